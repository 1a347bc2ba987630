"""This module compiles the source text that a registry gives for a Protobuf schema, with Google's own compiler."""

import base64
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from longplay.decoding.protobuf_records import MAIN_FILE, messages_in
from longplay.decoding.reader import UnusableSchema
from longplay.schemas.records import RegisteredSchema

_TIMEOUT_S = 30
_DESCRIPTOR = re.compile(r"[A-Za-z0-9+/=]*")
_RELATIVE_PATH = re.compile(r"(?!.*\.\.)[\w.-]+(/[\w.-]+)*")
_WELL_KNOWN = re.compile(r"google/protobuf/\w+\.proto")

# A registry knows these files by itself, and gives none of them. Their types are never read, so empty ones will do.
_BUILT_IN = re.compile(r"(google/type/\w+|confluent/types?/\w+|confluent/meta)\.proto")
_BUILT_IN_IMPORT = re.compile(rf"""\bimport\s+(\w+\s+)?["']{_BUILT_IN.pattern}["']\s*;""")
_CONFLUENT_OPTIONS = """
import "google/protobuf/descriptor.proto";
message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
extend google.protobuf.FileOptions { Meta file_meta = 1088; }
extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }
"""
_MAP_ENTRY_OPTION = re.compile(r"\boption\s+map_entry\s*=\s*true\s*;")
"""Some registries write this option, and protoc refuses it. The reader knows a map by the shape of its entries."""


def compiled(schema: RegisteredSchema) -> RegisteredSchema:
    """Returns the same schema with each file as a descriptor in base64. Any of them may be one already."""
    files = {name: text for name, text in schema.references.items() if not _is_supplied(name)}
    files[MAIN_FILE] = schema.text
    sources = {name: text for name, text in files.items() if not _DESCRIPTOR.fullmatch(text)}
    if not sources:
        return schema
    try:
        descriptors = [_descriptor(name, text) for name, text in files.items() if name not in sources]
        made = _run_protoc(_as_protoc_needs_them(sources), descriptors)
    except UnusableSchema:
        raise
    except Exception as error:
        raise UnusableSchema(repr(error)[:300]) from None
    has_short_maps = False
    for file in made:
        if file.name in sources:
            files[file.name] = base64.b64encode(file.SerializeToString()).decode()
        if file.name == MAIN_FILE and MAIN_FILE in sources:
            has_short_maps = any(message.options.map_entry for message in messages_in(file.message_type))
    return RegisteredSchema(
        format=schema.format, text=files.pop(MAIN_FILE), references=files, has_short_maps=has_short_maps
    )


def _is_supplied(name: str) -> bool:
    return bool(_WELL_KNOWN.fullmatch(name) or _BUILT_IN.fullmatch(name))


def _descriptor(name: str, text: str) -> Any:
    file = FileDescriptorProto.FromString(base64.b64decode(text))
    file.name = name
    return file


def _as_protoc_needs_them(sources: dict[str, str]) -> dict[str, str]:
    """Returns the sources, and files that declare what they use of the built-in ones, imported or not."""
    files = {name: _MAP_ENTRY_OPTION.sub("", _BUILT_IN_IMPORT.sub("", text)) for name, text in sources.items()}
    declarations = {"confluent": _CONFLUENT_OPTIONS}
    for package in "google.type", "confluent.type":
        types = set(re.findall(rf"\b{re.escape(package)}\.(\w+)", "\n".join(files.values())))
        declarations[package] = "\n".join(f"message {name} {{}}" for name in sorted(types))
    for package, text in declarations.items():
        path = f"{package.replace('.', '/')}/longplay.proto"
        for name in sources:
            if f"{package}." in files[name]:
                files[name] += f'\nimport "{path}";'
        files[path] = f'syntax = "proto3"; package {package}; {text}'
    return files


def _run_protoc(sources: dict[str, str], descriptors: list[Any]) -> list[Any]:
    """Runs protoc in a process of its own, since it reports only to the standard error stream."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary) / "sources"
        given = Path(temporary) / "given.bin"
        made = Path(temporary) / "made.bin"
        for name, text in sources.items():
            if not _RELATIVE_PATH.fullmatch(name):
                raise UnusableSchema(f'the name of its reference "{name[:100]}" is no relative path')
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        given.write_bytes(FileDescriptorSet(file=descriptors).SerializeToString())
        options = [f"--proto_path={folder}", f"--descriptor_set_in={given}", f"--descriptor_set_out={made}"]
        command = [sys.executable, "-P", "-m", "grpc_tools.protoc", *options, *(str(folder / name) for name in sources)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "warning" not in line.lower()]
            raise UnusableSchema(f"protoc says: {' '.join(errors).replace(f'{folder}/', '')[:300].rstrip('.')}")
        return list(FileDescriptorSet.FromString(made.read_bytes()).file)
