"""Stand-ins, on loopback, for a schema registry and for an OAuth token endpoint."""

import base64
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from harness.broker import free_port

LOGIN = "longplay", "tr0ub4dor-http"


class Service:
    """It asks for `LOGIN`. `stop` closes its port, and `start` opens the same one again."""

    def __init__(self):
        self.port, self.requests = free_port(), []
        self.url = f"http://127.0.0.1:{self.port}"
        self.login = LOGIN
        self._context = None

    def with_tls(self, authority):
        """It then serves HTTPS, with a certificate from this authority of `trustme`."""
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(self._context)
        self.url = f"https://127.0.0.1:{self.port}"
        return self

    def start(self):
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
                service.requests.append(url.path)
                login = base64.b64encode(":".join(service.login).encode()).decode()
                if self.headers["Authorization"] == f"Basic {login}":
                    status, answer = service.answer([*map(unquote, url.path.split("/")[1:])], parse_qs(url.query), body)
                else:
                    status, answer = 401, {"error": "invalid_client", "error_code": 401, "message": "Unauthorized"}
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._context:
            self._server.socket = self._context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def stop(self, *_):
        self._server.shutdown()
        self._server.server_close()

    __enter__, __exit__ = start, stop


class StandInRegistry(Service):
    """The routes of Confluent's API that its serializers and longplay use. It checks no compatibility.

    It gives Protobuf as the registry that it is `like` does, going by that one's source:

    - "confluent" gives source text, or a descriptor if it is asked for `format=serialized`.
    - "karapace" does so only for an id, and its descriptors lack the `oneof` that an `optional` field needs.
    - "old redpanda" gives only source text.
    - "apicurio" gives what was registered.
    """

    def __init__(self, like="confluent"):
        super().__init__()
        self.like = like
        self.sources = {}
        """The source text of each descriptor that may be registered."""
        self._schemas = {}
        """By context. An id is a place in its context's list, from 1."""
        self._subjects = {}

    def answer(self, path, query, body):
        is_serialized = query.get("format") == ["serialized"] and self.like != "old redpanda"
        match path:
            case ["schemas", "ids", id] if subject := self._subject_with(int(id), query.get("subject", [""])[0]):
                return 200, self._version(subject, int(id), is_serialized)
            case ["schemas", "ids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions", version] if subject in self._subjects:
                id = self._subjects[subject][int(version) - 1]
                return 200, self._version(subject, id, is_serialized and self.like != "karapace")
            case ["subjects", subject, "versions", _]:
                return 404, {"error_code": 40401, "message": "Subject not found"}
            case ["subjects", subject] | ["subjects", subject, "versions"]:
                schema = {key: value for key, value in json.loads(body).items() if value and value != "AVRO"}
                schemas = self._schemas.setdefault(_context(subject), [])
                schemas += [] if schema in schemas else [schema]
                id = schemas.index(schema) + 1
                versions = self._subjects.setdefault(subject, [])
                versions += [] if id in versions else [id]
                return 200, schema | {"subject": subject, "id": id, "version": versions.index(id) + 1}
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}

    def _subject_with(self, id, wanted):
        """A subject that is asked for must have the id, in any context. With none, it is the default context's."""
        having = [subject for subject, ids in self._subjects.items() if id in ids]
        if wanted:
            return next((each for each in having if each.removeprefix(_context(each)) == wanted), None)
        return next((each for each in having if not _context(each)), None)

    def _version(self, subject, id, is_serialized):
        schema = self._schemas[_context(subject)][id - 1]
        text = schema["schema"]
        if not is_serialized and self.like != "apicurio":
            text = self.sources.get(text, text)
        elif self.like == "karapace" and text in self.sources:
            text = _without_oneofs(text)
        version = self._subjects[subject].index(id) + 1
        return schema | {"schema": text, "subject": subject, "id": id, "version": version}


def _context(subject):
    return subject[: subject.index(":", 1) + 1] if subject.startswith(":.") else ""


def _without_oneofs(descriptor):
    file = FileDescriptorProto.FromString(base64.b64decode(descriptor))
    for message in file.message_type:
        message.ClearField("oneof_decl")
        for field in message.field:
            field.ClearField("oneof_index")
    return base64.b64encode(file.SerializeToString()).decode()


def unsigned_token(life_s):
    """A JSON Web Token of the kind that Kafka's own validator takes by default, and its expiry."""
    now_s = time.time()
    parts = {"alg": "none"}, {"sub": "longplay", "iat": now_s - 60, "exp": now_s + float(life_s)}
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)
    return "{}.{}.".format(*encoded), parts[1]["exp"]


def token_as_amazon_gives_it(life_s):
    token, expiry_s = unsigned_token(life_s)
    return token, int(expiry_s * 1000)


class TokenEndpoint(Service):
    def __init__(self, life_s):
        super().__init__()
        self._life_s, self.forms = life_s, []

    def answer(self, path, query, body):
        self.forms.append(parse_qs(body.decode()))
        return 200, {"access_token": unsigned_token(self._life_s)[0], "expires_in": self._life_s}
