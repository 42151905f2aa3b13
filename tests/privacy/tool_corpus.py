"""Model-labelled text and JSON as tools carry them. `§` stands for the secret."""

SECRET_FORMS = [
    *r"""
mysql -u root -p§ shop
sshpass -p § ssh deploy@web1
redis-cli -h cache -a § ping
docker login -u ci -p § registry.example.com
curl -su admin:§ https://example.com/api
curl -b 'sessionid=§' https://example.com
wget --http-password=§ https://example.com
az login --service-principal -u app -p § --tenant t
aws configure set aws_secret_access_key §
npm config set //registry.example.com/:_authToken §
gh secret set DEPLOY --body §
kubectl create secret generic db --from-literal=password=§
openssl rsa -in a.pem -passin pass:§
keytool -list -storepass § -keystore a.jks
ldapsearch -D cn=admin -w § -b dc=example
sqlcmd -S db -U sa -P §
htpasswd -b users alice §
echo § | docker login -u ci --password-stdin
echo 'root:§' | chpasswd
vault login §
mongosh -u admin -p § db
smbclient //files/share -U alice%§
java -Dspring.datasource.password=§ -jar app.jar
terraform apply -var 'db_password=§'
helm install db chart --set auth.rootPassword=§
PGPASSWORD=§ psql -h db
setx API_TOKEN §
$env:API_KEY = "§"
ConvertTo-SecureString "§" -AsPlainText -Force
ENV DB_PASSWORD §
machine example.com login alice password §
db.example.com:5432:shop:alice:§
requirepass §
CREATE USER app WITH PASSWORD '§';
ALTER USER app IDENTIFIED BY '§';
define('DB_PASSWORD', '§');
'password' => '§',
apiKey := "§"
const token: string = "§";
os.environ["API_KEY"] = "§"
os.getenv("API_KEY", "§")
requests.get(url, auth=("alice", "§"))
config.setPassword("§");
req.Header.Set("X-Api-Key", "§")
#define WIFI_PASSWORD "§"
psk="§"
PrivateKey = §
PresharedKey = §
client-key-data: §
SECRET_KEY_BASE=§
APP_KEY=base64:§
MYSQL_PWD=§
SMTP_PASS=§
ENCRYPTION_KEY=§
_auth=§
<add key="ApiKey" value="§" />
<property name="password" value="§"/>
<SecretAccessKey>§</SecretAccessKey>
<input type="hidden" name="csrf_token" value="§">
Server=db;Uid=sa;Pwd=§;
AccountName=a;AccountKey=§;EndpointSuffix=example.com
jdbc:oracle:thin:scott/§@db:1521/orcl
redis://:§@cache:6379/0
https://§@git.example.com/a/b.git
https://example.com/a?X-Amz-Signature=§&X-Amz-Expires=60
https://example.com/a?sv=2022-11-02&sig=§
https://example.com/callback?code=§&state=1
https://maps.example.com/api?key=§
https://discord.com/api/webhooks/123456789012345678/§§§
> Authorization: Token §
< Set-Cookie: sid=§; HttpOnly
PRIVATE-TOKEN: §
Ocp-Apim-Subscription-Key: §
proxy_set_header Authorization "Bearer §";
level=debug msg=login user=alice password=§
Config{User:alice Password:§}
Your temporary password is: §
Unseal Key 1: §
::add-mask::§
- name: DB_PASSWORD\n  value: §
password: |\n  §\n
alice:§@tcp(db:3306)/shop
alice:§@unix(/run/mysql.sock)/shop
http -a alice:§ example.com
{"pass\u0077ord": "§"}
{"key": "§"}
kind: Secret\nmetadata:\n  name: db\ndata:\n  db: §
echo § | gh auth login --with-token
htpasswd -nb alice §
""".replace(r"\n", "\r")
    .strip()
    .split("\n"),
    {"Credentials": {"SessionToken": "§"}},
    {"SecretString": "§"},
    {"Parameter": {"Name": "/app/db", "Type": "SecureString", "Value": "§"}},
    {"keys": [{"keyName": "key1", "value": "§"}]},
    {"primaryKey": "§"},
    {"auths": {"example.com": {"auth": "§"}}},
    {"kind": "Secret", "data": {"db": "§"}},
    {"kty": "oct", "k": "§"},
    {"key": "§"},
    {"pin": "§"},
    {"ParameterKey": "DBPassword", "ParameterValue": "§"},
    {"headers": [["x-api-key", "§"]]},
    {"recovery_codes": ["§"]},
    {"secretText": "§"},
]
SECRET_FORMS = [form.replace("\r", "\n") if type(form) is str else form for form in SECRET_FORMS]

NON_SECRETS = [
    *r"""
mkdir -p build/output
docker run --name mongo -p 27017:27017 mongo
cd mongo && mkdir -p data
htpasswd -n alice | tee users
ssh -p 2222 deploy@web1
docker run -p 8080:80 -u 1000:1000 nginx
mysql -u root -p shop
rsync -a host:/srv/data backup
git clone git@example.com:team/app.git
docker login --password-stdin registry.example.com
kubectl get secret db-credentials -o yaml
vault login -method=oidc
password: ${{ secrets.DB_PASSWORD }}
token: $CI_JOB_TOKEN
id-token: write
secrets: inherit
persist-credentials: false
key: npm-linux-x64-node20
secretName: tls-certificate
PasswordAuthentication no
password_file: /run/secrets/db
PWD=/home/alice/app
TOKEN_URL=https://example.com/oauth/token
max_tokens=4096
password = request.form["password"]
token = lexer.next_token()
def login(user: str, password: str) -> None:
self.api_key = api_key
const token = await getToken();
password: z.string().min(8),
api_key = os.environ["API_KEY"]
SyntaxError: Unexpected token: identifier
Failed password for root from 192.0.2.1 port 22
The password is incorrect.
Bearer authentication is required.
WWW-Authenticate: Bearer realm="example"
Access-Control-Allow-Headers: Authorization, Content-Type
root:x:0:0:root:/root:/bin/bash
src/app.py:1204:17:error:undefined
--- PASS: TestLogin (0.01s)
tests: pass=120 fail=0
PRIMARY KEY (id), FOREIGN KEY (user_id)
<input type="password" name="password" placeholder="Password">
https://example.com/search?key=title&code=US
image: app@sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
""".strip().split("\n"),
    {"key": "user:42"},
    {"key": "PROJ-1234"},
    {"Key": "photos/2024/IMG_20240101_1234.jpg"},
    {"key": "getUserAccountSettingsV2"},
    {"key": "3f2b8c1e-5d4a-4b6f-9a7e-1c2d3e4f5a6b"},
    {"key": "Enter"},
    {"primaryKey": "customer_id"},
    {"pin": 13, "mode": "output"},
    {"pin": "GPIO17"},
    {"pin": True},
    {"nextPageToken": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA"},
    {"usage": {"input_tokens": 1200}},
    {"token_type": "Bearer"},
    {"PasswordLastUsed": "2024-01-01T00:00:00Z"},
    {"secretKeyRef": {"name": "database", "key": "password"}},
    {"properties": {"password": {"type": "string"}}},
    {"idempotency_key": "Zk3Vq8Lm2Xw9Rt5Yb7Nc"},
    {"kind": "ConfigMap", "data": {"mode": "production"}},
]
