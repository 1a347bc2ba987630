"""Events as bytes, from Confluent's own serializers."""

import base64
import json
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpc_tools import protoc

from longplay.schemas.records import form_of
from tests.support.services import LOGIN

SHIPPED = Path(__file__).parents[2] / "docs" / "schemas"
_CONTEXT = SerializationContext("events", MessageField.VALUE)


def client_of(registry):
    return SchemaRegistryClient({"url": registry.url, "basic.auth.user.info": ":".join(LOGIN)})


def avro(registry, schema):
    serializer = AvroSerializer(client_of(registry), json.dumps(schema) if isinstance(schema, dict) else schema)
    return lambda record: serializer(record, _CONTEXT)


def protobuf(registry, folder, name, **sources):
    """`sources` are the text of each file, and `name` is that of a message in them."""
    for file, text in sources.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{file}.proto").write_text(text)
    options = [f"-I{folder}", f"-I{files('grpc_tools') / '_proto'}", "--include_imports", f"-o{folder / 'all.bin'}"]
    assert protoc.main(["protoc", *options, *(f"{file}.proto" for file in sources)]) == 0
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((folder / "all.bin").read_bytes()).file:
        pool.Add(file)
        if (source := sources.get(file.name.removesuffix(".proto"))) is not None:
            registry.sources[base64.b64encode(pool.FindFileByName(file.name).serialized_pb).decode()] = source
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
    serializer = ProtobufSerializer(kind, client_of(registry))
    return lambda record: serializer(json_format.ParseDict(record, kind()), _CONTEXT)


def shipped(registry, folder, format):
    """Writes any kind of event or record with the schemas in the docs."""
    writers = {}
    for file in "page", "unseen", "impression", "stream_end", "item", "user":
        name = file.title().replace("_", "")
        if format == "avro":
            writers[file] = avro(registry, (SHIPPED / f"{file}.avsc").read_text())
        else:
            text = (SHIPPED / f"{file}.proto").read_text()
            writers[file] = protobuf(registry, folder, f"longplay.{name}", **{file: text})

    def write(event):
        time = datetime.fromtimestamp(event["time"] / 1000, UTC)
        file = "page" if "shelves" in event else "unseen" if "unseen" in event else form_of(event).name.lower()
        writer = writers[file]
        return writer(event | {"time": time if format == "avro" else time.isoformat()})

    return write


def registry_settings(registry, format):
    login = f'registry_username = "{LOGIN[0]}"\nregistry_password = "{LOGIN[1]}"\n'
    return f'[intake]\nformat = "{format}"\nregistry_url = "{registry.url}"\n{login}'
