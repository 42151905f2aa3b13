"""The model-labelled corpus. Secrets are generated at run time, so that no scanner finds one in the repository."""

import base64
import random
import string

ALPHANUMERIC = string.ascii_letters + string.digits
_random = random.Random(2026)


def generate_value(length, alphabet=ALPHANUMERIC):
    return "".join(_random.choices(alphabet, k=length - 1)) + _random.choice(string.digits)


# Each § is replaced by a generated value.
TEMPLATES = [
    *r"""
DB_PASSWORD="§"
export API_KEY='§'
export STRIPE_KEY=§
GITHUB_PAT=§
SMTP_PASS=§
MYSQL_PWD=§
PGPASSWORD=§ psql -h db
API_TOKEN_PROD=§
SECRET_KEY_2=§
set TOKEN=§
$env:API_KEY = "§"
ENV NPM_TOKEN §
ENV DB_PASSWORD=§
TOKEN ?= §
aws_secret_access_key = §
aws_session_token=§
spring.datasource.password=§
//registry.example.com/:_authToken=§
_auth=§
client_secret = "§"
api-key = '§'
"password" = "§"
auth = { token = "§" }
password: §
  client-secret: "§"
  - apiKey: '§'
token: § # rotated monthly
client-key-data: §
PresharedKey = §
<password>§</password>
<wsse:Password Type="PasswordText">§</wsse:Password>
<apiKey><![CDATA[§]]></apiKey>
<add key="ApiKey" value="§"/>
<property name="db.password">§</property>
<user name="ann" password="§"/>
<name>DB_PASSWORD</name><value>§</value>
<input type="hidden" name="csrf_token" value="§">
<meta name="csrf-token" content="§">
{ apiKey: '§' }
const token = `§`;
apiKey := "§"
'password' => '§',
password: str = "§"
os.environ["OPENAI_API_KEY"] = "§"
connect(user="ann", password="§")
Client(api_key='§')
{'secret': '§'}
define('DB_PASSWORD', '§');
headers.set("X-Api-Key", "§")
Authorization: Basic §
Authorization: Bearer §
authorization: token §
Proxy-Authorization: Negotiate §
Authorization: Digest username="ann", response="§"
Authorization: AWS4-HMAC-SHA256 Credential=x, Signature=§
X-Api-Key: §
X-Auth-Token:§
PRIVATE-TOKEN: §
Ocp-Apim-Subscription-Key: §
X-Functions-Key: §
Mcp-Session-Id: §
Cookie: theme=dark; sid=§
Set-Cookie: session=§; Path=/; HttpOnly
JSESSIONID=§
rejected Bearer §
curl -u ann:§ https://example.com
curl -sS https://example.com --user 'ann:§'
curl -H "Authorization: Bearer §" https://example.com
curl -H 'X-API-Key: §' https://example.com
curl -b "sid=§" https://example.com
curl -d "grant_type=refresh_token&refresh_token=§&scope=a"
docker run -e DB_PASSWORD=§ image
docker run --env "API_TOKEN=§" image
docker login -u ann -p §
server --api-key §
server --password=§ --verbose
server --token "§"
server -secret §
mysql -u root -p§ shop
sshpass -p § ssh host
redis-cli -h cache -a §
kubectl create secret generic db --from-literal=password=§
aws configure set aws_secret_access_key §
machine example.com login ann password §
CREATE USER ann WITH PASSWORD '§';
CREATE USER ann IDENTIFIED BY '§';
the password is §
API key: §
postgres://ann:§@db:5432/shop
postgres://ann:a/§@db/shop
mongodb+srv://ann:p@§@cluster.example.com/shop
redis://:§@cache:6379
https://§@example.com/repository.git
jdbc:mysql://db/shop?user=ann&password=§
Server=db;User Id=ann;Password=§;Encrypt=true
Driver={SQL};Uid=ann;Pwd=§;
AccountName=shop;AccountKey=§==;EndpointSuffix=example.com
Endpoint=sb://example.com/;SharedAccessKey=§
host=db user=ann password=§ dbname=shop
https://example.com/?key=§
https://example.com/callback?code=§&state=1
https://example.com/#access_token=§&expires_in=60
https://example.com/blob?sv=1&sig=§
https://example.com/a?X-Amz-Signature=§
next=%2Fcb%3Faccess_token%3D§
next=%252Fcb%253Fapi_key%253D§
url=postgres%3A%2F%2Fann%3A§%40db%2Fshop
body=%7B%22password%22%3A%22§%22%7D
header=Authorization%3A%20Bearer%20§
https://hooks.slack.com/services/T0000/B0000/§
https://discord.com/api/webhooks/123456789012345678/§§
https://api.telegram.org/bot12345678:§§/getMe
{"password": "§"}
{"SecretString": "§"}
{"SecretAccessKey":"§"}
{"token": "§"}
{"slack_token": "§"}
{"stripeKey": "§"}
{"auth": "§"}
{"pass": "§"}
{"API key": "§"}
{"client_assertion": "§"}
{"password_confirmation": "§"}
{"apiKeys": ["§"]}
{"credentials": {"user": "ann", "key": "§"}}
{"secret": {"type": "opaque", "value": "§"}}
{"cookies": [{"name": "sid", "value": "§"}]}
{"env": [{"name": "DB_PASSWORD", "value": "§"}]}
{"Key": "api_token", "Value": "§"}
{"value": "§", "name": "DB_PASSWORD"}
{"Name": "/shop/db/password", "Type": "SecureString", "Value": "§"}
{"args": ["--api-key", "§"]}
{"args": ["-e", "TOKEN=§"]}
{"args": ["--header", "Authorization: Bearer §"]}
{"args": ["curl", "-u", "ann:§"]}
{"headers": [["Authorization", "Basic §"]]}
['--password', '§']
body was {\"password\": \"§\"}
{&quot;password&quot;:&quot;§&quot;}
{"name":"X-Api-Key","type":"text","value":"§"}
{"privateKeyPem": "§"}
secret_key_base: §
export KEY="§"
passwords = ["§"]
**Password:** §
**Token**: `§`
| password | § |
Incorrect API key provided: §
rejected token §
sent Basic §==
""".strip().splitlines(),
    "- name: DB_PASSWORD\n  value: §",
    "args:\n  - --token\n  - §",
    "password: |\n  §\nuser: ann",
    'secret = """\n§\n"""',
    "machine example.com\n  login ann\n  password §\n",
    "[database]\r\nuser=ann\r\npassword=§\r\n",
    "curl https://example.com \\\n  -u ann:§",
    'data: {"password":\ndata: "§"}\n\n',
    "api_keys:\n  - first0123\n  - §",
    'Content-Disposition: form-data; name="password"\r\n\r\n§\r\n--boundary',
    "é ☃ 😀 password=§",
    *(
        f"-----BEGIN {kind}-----{newline}§§{newline}§{newline}-----END {kind}-----"
        for kind in ("PRIVATE KEY", "RSA PRIVATE KEY", "OPENSSH PRIVATE KEY", "PGP PRIVATE KEY BLOCK")
        for newline in ("\n", "\\n")
    ),
]

# Each prefix, with the length of what follows it.
_PREFIXES = """
ghp_:36 gho_:36 ghu_:36 ghs_:36 ghr_:36 github_pat_:82 glpat-:20 glrt-:20 gldt-:20 xoxb-1234567-:24 xoxp-1234567-:32
xapp-1-:40 sk-:48 sk-proj-:64 sk-ant-api03-:93 sk_live_:24 sk_test_:24 rk_live_:24 whsec_:32 AIza:35 ya29.:60 GOCSPX-:28
npm_:36 pypi-AgE:60 hf_:34 gsk_:52 xai-:80 pplx-:48 r8_:37 SG.aaaaaaaaaaaaaaaaaaaaaa.:43 shpat_:32 dop_v1_:64 hvs.:90
dckr_pat_:27 lin_api_:40 ntn_:46 ATATT3:120 sbp_:40 glsa_:41 sntrys_:64 sq0atp-:22 figd_:40 PMAK-:59 tskey-auth-:40
dp.pt.:43
"""


def _generate_secrets():
    for template in TEMPLATES:
        value = generate_value(20)
        yield template.replace("§", value), value
    for entry in _PREFIXES.split():
        prefix, length = entry.split(":")
        value = generate_value(int(length))
        yield f"use\n{prefix}{value} here", value
    for prefix, length, alphabet in (("AKIA", 16, "ABCD234"), ("ASIA", 16, "ABCD234"), ("dapi", 32, "abcdef012")):
        value = generate_value(length, alphabet)
        yield f"({prefix}{value})", value
    header, signature = base64.urlsafe_b64encode(b'{"alg":"HS256"}').decode(), generate_value(43)
    yield f"got {header}.{generate_value(30)}.{signature}.", signature
    for value in (
        "swordfish",
        "mysupersecret",
        "Blue_Horse",
        "hunter2",
        "p@ss!w0rd#1",
        "Tr0ub4dor&3",
        "süß-geheim-1",
        "987654",
        "aB3(x9$Lq",
    ):
        for template in ("PASSWORD=§", "password: §", 'password = "§"', "<password>§</password>", "run --password §"):
            yield template.replace("§", value), value
    yield "passphrase: correct horse battery staple", "battery staple"


SECRETS = list(_generate_secrets())  # (text, secret) pairs

NON_SECRETS = r"""
PWD=/home/user/project-two
OLDPWD=/srv/app2
PWD=C:\Users\ann
{"PWD": "/home/user/project-two"}
PATH=/usr/bin:/bin
SSH_AUTH_SOCK=/tmp/ssh-a1b2c3/agent.1
TOKEN_URL=https://example.com/oauth2/token
PASSWORD_FILE=/run/secrets/db1
PASSWORD_MIN_LENGTH=12
TOKENIZERS_PARALLELISM=false
SSH_KEY=~/.ssh/id_ed25519
TLS_KEY=certs/server1.pem
PUBLIC_KEY=MFkwEwYHKoZIzj0CAQ1
CACHE_KEY=build-4f9a1c2b8d
API_KEY=
API_KEY=""
API_KEY=$API_KEY
API_KEY=${API_KEY}
API_KEY="${API_KEY:-}"
API_KEY=$(cat key.txt)
API_KEY=<your key>
API_KEY=your-api-key-here
API_KEY=xxxxxxxx
set TOKEN=%TOKEN%
password: ********
password: [REDACTED]
password: "{{ vault_password }}"
token: ${{ secrets.GITHUB_TOKEN }}
password: null
password: required
use_token: true
secret: false
max_tokens: 4096
max_tokens=4096
tokens: 1532
token_type: bearer
secretName: tls-2024
key: colour
key=value
primary_key=True
auth: none
auth: oauth2
pass: 12
session: 3
signature: (a: int) -> str
author: Ann Example
monkey=banana123
compass: north1234
bypass=cache1234
turkey: roasted2024
the password policy is strict
the password is incorrect
| password | string | required |
**Token**: the text of one lexeme
basic internationalization support
the token is expired
the token was refreshed
Password: must be at least 8 characters
Error: invalid token: unexpected end of input
Enter your password:
Forgot your password? Reset it here.
Sign in with password or passkey
the bearer of bad news
Bearer authentication is required
Basic usage of the API key
a secret garden
The key is consistency.
tests pass 100% of the time
token count 123456789
cookie recipe: flour, sugar
Unexpected token '<' at position 0
Unexpected token: }
Missing Authorization header
Authorization: Bearer <token>
Authorization: Bearer $TOKEN
Authorization: Bearer ${token}
WWW-Authenticate: Bearer realm="shop", error="invalid_token"
Access-Control-Allow-Credentials: true
Access-Control-Allow-Headers: Authorization, Content-Type
Idempotency-Key: 4f9a1c2b-8d7e
Sec-WebSocket-Key: dGhlIHNhbXBsZTE=
password = get_password()
password = request.form["password"]
token = self.token
token = tokens[0]
token = await fetch_token()
token = None
self.password = password
api_key = os.environ.get("API_KEY")
secret = base64.b64decode(data)
def login(user: str, password: str) -> None:
def login(user, password=None):
connect(user=user, password=password)
Client(api_key=api_key)
Client(token=settings.token)
if token == "eof":
if password != confirmation:
for key, value in items:
sorted(rows, key=len)
const token = process.env.TOKEN;
const apiKey = config.apiKey;
password: string;
token?: string
credentials: Credentials
{ token: accessToken }
fetch(url, { credentials: "include" })
import secrets
from jwt import decode
token := lexer.Next()
let token = match next {
f"Bearer {token}"
print("password:", password)
getpass("Password: ")
input("Enter token: ") + input("Name: ")
<input type="password" name="password">
<label for="password">Password</label>
<password></password>
<password>${db.password}</password>
<key>CFBundleName</key>
usage: server --token <token>
usage: server --token TOKEN
--password PASSWORD  the password to use
server --password-file /run/db1
server --no-password --verbose
server --token --verbose
server --max-tokens 4096
docker login --password-stdin
docker run -p 8080:80 -u 1000:1000 image
docker run -e API_KEY image
mkdir -p build/out1
mysql -u root -p shop
curl -u "$USER:$PASSWORD" https://example.com
curl https://example.com/a1b2c3
git push -u origin main
ssh://git@example.com/shop.git
git@example.com:shop/app.git
http://localhost:8080/users/ann@example.com
https://example.com/@ann
https://example.com:8443/a?mail=ann@example.com
postgres://ann:${PASSWORD}@db/shop
postgres://db:5432/shop
mailto:ann@example.com
https://example.com/?page_token=CiAKGjBpNDd2
https://example.com/?q=password&sort=key
https://example.com/{id}?token={token}
https://example.com/docs/token
next=%2Fdocs%2Ftoken%20guide
task-1234567890abcdefghijklmnop
sk-learn-is-a-library-for-python
risk-assessment-2024-Q1-final-Version
npm_config_registry
hf_hub_download
ghp_short
ASIA-PACIFIC
eyJhbGciOiJIUzI1NiJ9
commit 9fceb02d0ae598e95dc970b74767f19372d61af8
550e8400-e29b-41d4-a716-446655440000
sha256:9f86d081884c7d659a2feaa0c55ad015
-----BEGIN PUBLIC KEY----- MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAE
-----BEGIN CERTIFICATE----- MIIBszCCAVmgAwIBAgIUQ1
ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMq
{"token": "DOGE"}
{"token": "ethereum"}
{"fromToken": "USDC", "toToken": "wETH"}
{"token": "0x6B175474E89094C44Da98b954EedeAC495271d0F"}
{"tokens": ["Hello", "world"]}
{"token": 17}
{"maxTokens": 100}
{"usage": {"input_tokens": 123456, "output_tokens": 7}}
{"progressToken": "4f9a1c2b8d7e"}
{"nextPageToken": "CiAKGjBpNDd2"}
{"NextToken": "CiAKGjBpNDd2"}
{"continuation_token": "CiAKGjBpNDd2"}
{"nextSyncToken": "CiAKGjBpNDd2"}
{"nextCursor": "eyJwYWdlIjogMn0="}
{"eos_token": "</s>"}
{"key": "PROJ-12345"}
{"issueKey": "PROJ-12345"}
{"objectKey": "4f9a1c2b8d7e"}
{"partitionKey": "user#12345678"}
{"idempotency_key": "4f9a1c2b8d7e"}
{"publicKey": "MFkwEwYHKoZIzj0CAQ1"}
{"keys": ["a1b2c3d4e5"]}
{"hasPassword": "yes"}
{"password": null, "secret": true, "token": ""}
{"auth": {"mode": "oauth2-pkce"}}
{"required": ["password", "user"]}
{"required": ["token", "address1"]}
{"enum": ["password", "oauth2client"]}
{"enum": ["api_key", "sha256hmac", "none"]}
{"grant_type": "password", "scope": "read"}
{"name": "password", "description": "Your password", "required": true}
{"name": "get_token", "title": "Get a token"}
{"type": "token", "content": "Hello there, reader"}
{"properties": {"password": {"type": "string", "minLength": 8}}}
{"properties": {"token": {"enum": ["USDC", "ETH"]}}}
{"properties": {"apiKey": {"pattern": "^[a-z]+$"}}}
{"properties": {"secret": {"const": "fixed"}}}
{"properties": {"password": {"$ref": "#/$defs/Password"}}}
{"properties": {"secrets": {"items": {"type": "string"}}}}
{"properties": {"token": {"type": "string"}, "value": {"type": "string"}}}
{"$defs": {"Credentials": {"properties": {"user": {"type": "string"}}}}}
{"dependentRequired": {"password": ["user"]}}
{"pattern": "^token=[a-z]+$"}
{"description": "API key: the key of your account"}
{"description": "Bearer token for the upstream service"}
{"code": -32600, "message": "Invalid token"}
""".strip().splitlines()
