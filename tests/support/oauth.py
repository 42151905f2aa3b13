"""Build an OAuth login step by step. All defaults conform to the spec, and a parameter set to None is omitted."""

import base64
import json
from urllib.parse import urlencode

from mcp_audit.observations import codec
from mcp_audit.privacy.redaction import Redactor
from support.conversation import STATELESS_REVISION, URL, Conversation, call, result, to_stateless

ISSUER = "https://auth.test"
RESOURCE_METADATA_URL = "http://mcp.test/.well-known/oauth-protected-resource/mcp"
REDIRECT_URI = "http://127.0.0.1:7000/callback"
CODE = "Zk3q9XbT1mVa7RcY"
VERIFIER = "w8Hn2LpQ5sDf0GjK4zXc6VbN1mAe3RtY7uIo9PlMkJh"
CLIENT_SECRET = "c7Yt2Wq9Lm4Xz8Vb"
ACCESS_TOKEN = "a1Rk7Tz4Qp9Wm2Xv6Lc8Nb"
REFRESH_TOKEN = "r5Hd8Js3Fg6Kl1Zx9Cv2Bn"


def make_jwt(**claims):
    parts = [json.dumps(part).encode() for part in ({"alg": "RS256"}, claims)] + [b"signature-bytes"]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def _omit_none(fields):
    return {name: value for name, value in fields.items() if value is not None}


class OAuthConversation(Conversation):
    def __init__(self, revision=STATELESS_REVISION, **options):
        super().__init__(revision, session=None, **options)

    def send_call(self, token=None, headers=None, **extra):
        """Start a `tools/call`, whose request ID is the exchange ID of the returned response minus 1."""
        message = call(next(self.numbers))
        headers = {"authorization": token and f"Bearer {token}"} | (headers or {})
        return self.post(to_stateless(message) if self.revision == STATELESS_REVISION else message, headers, **extra)

    def accept_call(self, token=ACCESS_TOKEN, **extra):
        response = self.send_call(token, **extra)
        message = result(response.exchange - 1)
        response.json(to_stateless(message) if self.revision == STATELESS_REVISION else message)
        return self

    def reject_call(self, token=None, status=401, headers=None, url=None, **parameters):
        defaults = {"resource_metadata": RESOURCE_METADATA_URL, "scope": "read", "error": token and "invalid_token"}
        challenge = ", ".join(f'{name}="{value}"' for name, value in _omit_none(defaults | parameters).items())
        self.send_call(token, headers, url=url).status(status, {"www-authenticate": f"Bearer {challenge}"})
        return self

    def send_oauth_request(self, http_method, url, body=b"", headers=None):
        return self.http(http_method, body, {"mcp-protocol-version": None} | (headers or {}), url)

    def get_resource_metadata(self, url=RESOURCE_METADATA_URL, **fields):
        document = {"resource": URL, "authorization_servers": [ISSUER]} | fields
        self.send_oauth_request("GET", url).json(_omit_none(document))
        return self

    def get_server_metadata(self, path="/.well-known/oauth-authorization-server", **fields):
        document = {
            "issuer": ISSUER,
            "authorization_endpoint": f"{ISSUER}/authorize",
            "token_endpoint": f"{ISSUER}/token",
            "registration_endpoint": f"{ISSUER}/register",
            "code_challenge_methods_supported": ["S256"],
        }
        self.send_oauth_request("GET", ISSUER + path).json(_omit_none(document | fields))
        return self

    def discover_endpoints(self, **fields):
        return self.reject_call().get_resource_metadata().get_server_metadata(**fields)

    def register_client(self, status=201, **fields):
        document = {"redirect_uris": [REDIRECT_URI]}
        response = self.send_oauth_request("POST", f"{ISSUER}/register", document)
        response.json(document | {"client_id": "client-1"} | fields, status)
        return self

    def request_authorization(self, response=None, **parameters):
        defaults = {
            "response_type": "code",
            "client_id": "client-1",
            "redirect_uri": REDIRECT_URI,
            "scope": "read",
            "state": "state-1",
            "code_challenge": f"challenge-{next(self.numbers)}",
            "code_challenge_method": "S256",
            "resource": URL,
        }
        url = f"{ISSUER}/authorize?{urlencode(_omit_none(defaults | parameters))}"
        query = urlencode(_omit_none({"code": CODE, "state": "state-1", "iss": ISSUER} | (response or {})))
        location = f"{parameters.get('redirect_uri', REDIRECT_URI)}?{query}"
        self.send_oauth_request("GET", url, headers={"user-agent": "browser"}).status(302, {"location": location})
        return self

    def start_token_request(self, **parameters):
        body = urlencode(_omit_none(parameters | {"client_id": "client-1", "resource": URL} | parameters)).encode()
        return self.send_oauth_request("POST", f"{ISSUER}/token", body)

    def request_token(self, response=None, status=200, **parameters):
        defaults = {"code": CODE, "grant_type": "authorization_code", "code_verifier": VERIFIER}
        document = {"access_token": ACCESS_TOKEN, "token_type": "Bearer", "refresh_token": REFRESH_TOKEN}
        document = (document if status == 200 else {}) | (response or {})
        self.start_token_request(**defaults | parameters).json(_omit_none(document), status)
        return self

    def refresh_token(self, response=None, status=200, **parameters):
        defaults = {"grant_type": "refresh_token", "refresh_token": REFRESH_TOKEN, "code": None, "code_verifier": None}
        return self.request_token(response, status, **defaults | parameters)

    def obtain_token(self, **response):
        return self.discover_endpoints().register_client().request_authorization().request_token(response)

    def list_logins(self):
        """Return the kind, the status and the step names of each login."""
        logins = self.audit.oauth.logins.listed_logins
        return [(login.kind, login.status, [step.name for step in login.steps]) for login in logins]

    def start_recording(self):
        """Return a list that receives the lines of a recording."""
        lines, limits = [], self.audit.context.limits

        def append_line(observation, size):
            lines.append(codec.encode_observation(observation, size))

        redactor = Redactor(self.audit.masker, limits.message_bytes, limits.growth, append_line)
        self.audit.observation_listeners.append(redactor.feed)
        return lines

    def replay_recording(self, lines):
        for line in lines:
            self.audit.feed(observation := codec.decode_observation(json.loads(line)))
            self.clock[0] = observation.t
        return self
