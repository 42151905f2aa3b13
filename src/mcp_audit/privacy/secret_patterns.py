"""The tables of secret patterns. privacy/detection.py applies them.

A trigger is a Hyperscan expression; one pass finds all triggers. A `re` pattern runs only at a trigger's position, and
each of its repetitions is either bounded or consumes the secret, which keeps the total time linear.
"""

import re
from typing import NamedTuple

# Lower-case patterns for the end of a name. Both `re` and Hyperscan compile them.
SECRET_NAMES = (
    r"token|secrets?|passw(?:or)?ds?|pass[-_]?phrase|pwd|authorization|jwt|bearer|credentials?|cookies?|mnemonic"
    r"|(?:store|key|require)pass"
    r"|sess(?:ion)?[-_]?id|(?:seed|recovery)[-_ ]?phrase"
    r"|(?:api|access|private|secret|signing|encryption|subscription|master|account|license|auth|unseal)[-_ ]?keys?"
)
AMBIGUOUS_NAMES = (
    r"[a-z0-9_.-]keys?|tokens|auth|authentication|pat|pass|pw|creds|signature|assertion|session|otp|psk|sid"
)
NAME_SUFFIX = (
    r"[-_.]?(?:string|binary|value|data|text|hash|pem|json|base|b64|base64|raw|plain|confirm|confirmation|old|new"
    r"|prod|production|staging|dev|test|live|v?[0-9][0-9]?)"
)
URL_PARAMETERS = r"key|code|code_verifier|auth|sig|sid|session|ticket"


class TokenFormat(NamedTuple):
    """A secret that identifies itself: one of `prefixes`, then `body`."""

    name: str
    prefixes: str  # separated by spaces
    body: str


class ContextPattern(NamedTuple):
    """A secret that its context identifies. `pattern` starts at `keyword`, and its last matched group is the secret."""

    name: str
    keyword: str  # a case-insensitive literal
    pattern: str  # compiled on first use


_BASE62, _BASE64_URL, _HEX = "[A-Za-z0-9]", "[A-Za-z0-9_-]", "[0-9a-f]"

TOKEN_FORMATS = (
    TokenFormat("jwt", "eyJ", rf"{_BASE64_URL}{{8,2000}}+\.{_BASE64_URL}*+(?:\.{_BASE64_URL}*+){{1,3}}(?<!\.)"),
    TokenFormat("github", "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", r"\w{30,}+"),
    TokenFormat("gitlab", "glpat- glrt- gldt- glptt- glcbt- gloas-", rf"{_BASE64_URL}{{20,}}+"),
    TokenFormat("slack", "xoxb- xoxp- xoxa- xoxr- xoxs- xoxe- xoxc- xapp-", r"\d[A-Za-z0-9-]{10,}+"),
    TokenFormat("openai-anthropic", "sk-", rf"(?=[\w-]{{0,60}}(?:[A-Z]|[a-z0-9]{{20}})){_BASE64_URL}{{20,}}+"),
    TokenFormat("stripe", "sk_live_ sk_test_ rk_live_ rk_test_ whsec_", rf"{_BASE62}{{16,}}+"),
    TokenFormat("aws", "AKIA ASIA", r"[A-Z0-9]{16}(?![\w+/])"),
    TokenFormat("google-api", "AIza", rf"{_BASE64_URL}{{35}}(?![\w+/])"),
    TokenFormat("google-oauth", "ya29. GOCSPX- 1//0", rf"{_BASE64_URL}{{24,}}+(?:\.{_BASE64_URL}++)*+"),
    TokenFormat("npm", "npm_", rf"{_BASE62}{{36,}}+"),
    TokenFormat("pypi", "pypi-AgE", rf"{_BASE64_URL}{{30,}}+"),
    TokenFormat("model-apis", "hf_ gsk_ xai- pplx- r8_", rf"{_BASE62}{{30,}}+"),
    TokenFormat("sendgrid", "SG.", rf"{_BASE64_URL}{{16,32}}\.{_BASE64_URL}{{30,}}+"),
    TokenFormat("shopify", "shpat_ shpss_ shpca_ shppa_", rf"{_BASE62}{{32,}}+"),
    TokenFormat("digitalocean", "dop_v1_ doo_v1_ dor_v1_", rf"{_BASE62}{{40,}}+"),
    TokenFormat("databricks", "dapi", rf"{_HEX}{{32,}}+"),
    TokenFormat("vault", "hvs. hvb.", rf"{_BASE64_URL}{{24,}}+"),
    TokenFormat("docker", "dckr_pat_", rf"{_BASE64_URL}{{24,}}+"),
    TokenFormat("linear-notion", "lin_api_ ntn_", rf"{_BASE62}{{32,}}+"),
    TokenFormat("atlassian", "ATATT3", r"[\w=-]{30,}+"),
    TokenFormat("supabase", "sbp_ sb_secret_", rf"{_BASE64_URL}{{30,}}+"),
    TokenFormat("grafana-sentry", "glsa_ glc_ sntrys_ sntryu_", r"[\w+/=]{32,}+"),
    TokenFormat("square-figma", "sq0atp- sq0csp- figd_", rf"{_BASE64_URL}{{22,}}+"),
    TokenFormat("postman-tailscale", "PMAK- tskey-", rf"{_BASE64_URL}{{24,}}+"),
    TokenFormat("doppler", "dp.pt. dp.st.", r"[\w.-]{40,}+"),
    TokenFormat("age", "AGE-SECRET-KEY-1", r"[A-Z0-9]{50,}+"),
)

_ARGUMENT = r"""(?:"([^"\n]{1,512})"|'([^'\n]{1,512})'|([^\s"']++))"""
_USER_AND_PASSWORD = r"""(?:"[^\s:"]{0,128}:([^"\n]++)|'[^\s:']{0,128}:([^'\n]++)|[^\s:"']{0,128}:([^\s"']++))"""
_COMMAND_LINE = r"(?:[^\n|;]|(?<=\\)\n){0,400}?"

_PASSWORD_OPTIONS = {
    "-p": "mongo mongosh mongodump mongorestore",
    "-P": "sqlcmd mosquitto_pub mosquitto_sub ipmitool",
    "-w": "ldapsearch ldapadd ldapmodify ldapdelete",
}


def _define_context(name: str, keyword: str, pattern: str) -> ContextPattern:
    return ContextPattern(name, keyword, f"(?a)(?i:{re.escape(keyword)}){pattern}")


CONTEXT_PATTERNS = (
    _define_context(
        "bearer", "bearer ", r"(?=[\w.~+/-]{0,200}(?:\d|[a-z][A-Z]))([\w.~+/-]{16,}+(?<!\.)=*|[\w.~+/-]{15,}\w)"
    ),
    _define_context(
        "pem",
        "private key",
        r"(?: BLOCK)?-----(?:\s|\\+[rn]){0,20}+"
        r"((?:(?:Proc-Type|DEK-Info|Version|Comment): [\w ,.-]{1,80}\s{1,9}){0,4}"
        r"[A-Za-z0-9+/]{16}(?:[\s\\]*+[A-Za-z0-9+/=]++)*+)",
    ),
    _define_context(
        "curl-user",
        "curl ",
        rf"{_COMMAND_LINE}(?<![\w-])(?:-[a-zA-Z]{{0,4}}[uU] ?|--(?:proxy-)?user[ =]){_USER_AND_PASSWORD}",
    ),
    _define_context("curl-cookie", "curl ", rf"""{_COMMAND_LINE}(?<![\w-])-b ["']?[\w.-]{{1,64}}=([^"'\s]++)"""),
    *(
        _define_context("user-in-list", f'"{option}', r'",\s{0,40}"[^\s:"\\]{0,128}:(?!\d+")((?:[^"\\\n]|\\.)++)')
        for option in ("-u", "--user")
    ),
    _define_context("mysql", "mysql", rf"(?:dump|admin)?(?= ){_COMMAND_LINE} -p{_ARGUMENT}"),
    _define_context("basic", "basic ", r"(?=[A-Za-z+/]{0,40}\d[A-Za-z]|[A-Za-z0-9+/]{16,200}=)([A-Za-z0-9+/]{16,}+=*)"),
    _define_context("sshpass", "sshpass", rf" -p ?{_ARGUMENT}"),
    _define_context("registry-login", " login -", rf"(?:{_COMMAND_LINE} -)?p {_ARGUMENT}"),
    _define_context("redis-cli", "redis-cli", rf"{_COMMAND_LINE} -a {_ARGUMENT}"),
    *(
        _define_context(command, command, rf"(?= )[^\n|;&]{{0,400}}? {option} (?!-|[\d.:]{{0,30}}:\d){_ARGUMENT}")
        for option, commands in _PASSWORD_OPTIONS.items()
        for command in commands.split()
    ),
    *(
        _define_context("httpie", f"{command} ", rf"(?:{_COMMAND_LINE} )??(?:-a |--auth[ =]){_USER_AND_PASSWORD}")
        for command in ("http", "https", "xh")
    ),
    _define_context("gh-secret", "gh secret set", rf"{_COMMAND_LINE} (?:-b|--body)[ =]{_ARGUMENT}"),
    _define_context("unseal-key", "unseal key ", r"\d{1,3}: ([\w+/=]{16,}+)"),
    _define_context("setter", "password(", r"""["']((?<=set[pP]assword\(.)[^"'\n]{1,512}+)["']\)"""),
    _define_context("samba", "smbclient", rf"""{_COMMAND_LINE} -U ?["']?[\w.\\/@-]{{1,64}}%([^\s"']++)"""),
    _define_context(
        "htpasswd",
        "htpasswd -",
        rf"(?=\w{{0,4}}b)(?:(?=\w{{0,4}}n)\w{{1,5}}|\w{{1,5}} \S{{1,200}}) [\w.@-]{{1,64}} {_ARGUMENT}",
    ),
    _define_context("vault-login", "vault login ", r"(?=[\w.-]{0,40}\d)(\w[\w.-]{15,}+)(?!=)"),
    _define_context("powershell", "convertto-securestring ", rf"(?:-String )?(?![-$]){_ARGUMENT}"),
    _define_context("oracle", "jdbc:oracle:", r"""\w{3,4}:\w{1,64}/([^\s@"']{1,128}+)@"""),
    _define_context("actions-mask", "::add-mask::", r"""([^\s"']++)"""),
    *(
        _define_context("user-in-tuple", keyword, r"""["'][^"'\n]{0,128}["'], ?["']([^"'\n]{1,512}+)["']\)""")
        for keyword in ("auth=(", "auth = (", "basicauth(", "digestauth(", "credential(", "credentials(")
    ),
    _define_context("sql", "identified by ", _ARGUMENT.replace(r"""|([^\s"']++)""", "")),
    _define_context("slack-webhook", "hooks.slack.com", r"/\w{1,16}/\w{1,32}/\w{1,32}/(\w{16,}+)"),
    _define_context("discord-webhook", "webhooks", r"/\d{17,20}/([\w-]{30,}+)"),
    _define_context("telegram", "api.telegram.org", r"/bot\d{6,12}:([\w-]{30,}+)"),
)

_AFTER_NAME = r"[\t \"'`\\:=<>%&*\]\r\n]"
# Each trigger ends one character after the name. Triggers also match in JSON-escaped and percent-encoded text.
NAME_TRIGGERS = (
    rf"(?:{AMBIGUOUS_NAMES})(?:[-_]?v?[0-9][0-9]?)?{_AFTER_NAME}",
    rf"(?:{SECRET_NAMES}|[-_]key)(?:{NAME_SUFFIX})?{_AFTER_NAME}",
    r"(?-i:KEY)=",
    r"pin[\"'\\:=>]",
    rf"(?:[?&]|u0026|%3f|%26)(?:{URL_PARAMETERS})[=%\\]",
)
USERINFO_TRIGGER = r"(?::\\*/\\*/|%3a%2f%2f)[^\s@\"]*(?:@|%40)"

# The separators between a secret name and its value. Each pattern starts at the end of the name.
SPACE = r"(?:\s|(?<=[\r\n])data:){0,200}+"  # JSON may span the lines of an SSE event
_TYPE_ANNOTATION = r"(?:: ?&?(?:str|string|String|SecretStr)(?= ?=))?"
_OTHER_MEMBERS = r"""(?:["']?\w{1,20}["']?[:=] ?(?:"[^"\n]{0,80}"|\w{1,20})[,\s]\s{0,40}+){0,3}?"""
# Excludes fault specs, as in `expire-token:tool=search` and `status:endpoint=token: MESSAGE`.
_NOT_FAULT_SPEC = r"(?!(?<=(?<![\w-])expire-token):[a-z-]{2,16}=[^=\s]|(?<=[:,]endpoint=token): )"
VALUE_SEPARATORS = {
    "member": re.compile(rf"""["']{SPACE}:{SPACE}"""),
    "markup": re.compile(r"""\*\*: |:\*\* |\*{0,2} {0,40}\| {1,40}|&quot;: ?&quot;| provided: |"\r?\n\r?\n"""),
    "sequence": re.compile(r""":\r?\n {0,40}- """),
    "assignment": re.compile(
        rf"""{_NOT_FAULT_SPEC}(?:["'`]\]?|\])?{_TYPE_ANNOTATION}[ \t]{{0,40}}"""
        r"(?::=|=>|\?=|=(?!=)|:(?![:/]))[ \t]{0,40}"
    ),
    "pair": re.compile(
        rf"""["']?(?:</\w{{1,20}}>)?,?{SPACE}{_OTHER_MEMBERS}[<"']?\w{{0,12}}(?i:value|content)["']? ?[:=>]{SPACE}"""
    ),
    "element": re.compile(r"""["']?(?: [\w:]{1,20}="[^"\n]{0,80}"){0,3}>\s{0,40}(?:<!\[CDATA\[)?"""),
    "list": re.compile(rf"""["']{SPACE},{SPACE}(?=["'])|\r?\n {{0,40}}- """),
    "argument": re.compile(r"[ \t]{1,40}(?:\\\n\s{0,40})?"),
}
REVERSED_PAIR = re.compile(r'"[vV]alue"\s*:\s*"((?:[^"\\]|\\.)*+)"\s*,\s*"(?i:name|key)"\s*:\s*"\Z')
