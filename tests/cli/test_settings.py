"""A setting is read as it was meant, or refused."""

import pytest

from threadgate.errors import StartupError
from threadgate.settings import load_settings

TENANTS = "THREADGATE_ALLOWED_TENANTS"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("THREADGATE_ENV_FILE", raising=False)

    def load(text="", **variables):
        (tmp_path / ".env").write_text(text)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return load


@pytest.mark.parametrize(
    "value",
    ["acme,globex", '"acme, globex" # ours', '["acme","globex"]', """'[ "acme",\n "globex" ]'""", "${ONE},globex"],
)
def test_ways_to_write_a_list(load, value):
    assert load(f"ONE=acme\nexport {TENANTS}={value}").allowed_tenants == ["acme", "globex"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f'{TENANTS}="acme","globex"', "line 1"),
        (f'{TENANTS}="acme', "line 1"),
        (f"{TENANTS}: acme", "line 1"),
        (f"set {TENANTS}=acme", "line 1"),
        (f"$env:{TENANTS}=acme", "line 1"),
        (TENANTS, "line 1"),
        (f"{TENANTS}=${{NOT_SET_ANYWHERE}}", "line 1.*NOT_SET_ANYWHERE"),
        (f"{TENANTS}=['acme','globex']", "JSON array"),
        (f"{TENANTS}=[acme,globex]", "JSON array"),
        (f'{TENANTS}=acme,"globex"', "quotes"),
        (f"{TENANTS}=acme;globex", "commas"),
        (f"{TENANTS}=[]", "names no tenant"),
        (f"{TENANTS}=,", "names no tenant"),
        (f"{TENANTS}=acme globex", "commas"),
        (f"{TENANTS}=$NOPE", "name of a variable"),
        (f"{TENANTS}=acme,%NOPE%", "name of a variable"),
        ("THREADGATE_JWT_AUDIENCE=one two", "commas"),
        ("THREADGATE_FIXED_TENANT=$(TENANT)", "name of a variable"),
        ("THREADGATE_ARCHIVE_URL=s3://$BUCKET/threads", "name of a variable"),
        ("THREADGATE_JWT_SECRET=$THE_SECRET_THAT_THE_VAULT_SHOULD_GIVE", "name of a variable"),
        ("THREADGATE_FIXED_TENANT=\u201cacme\u201d", "quotes"),
        ("THREADGATE_TENANTS=acme", "not a setting"),
        ("THREADGATE_PORT=9000", "not a setting"),
        ("THREADGATE_ENV_FILE=other.env", "environment"),
    ],
)
def test_a_line_that_would_be_skipped_or_misread(load, line, cause):
    with pytest.raises(StartupError, match=cause):
        load(line)


@pytest.mark.parametrize(
    "name", ["ALLOWED_TENANTS", "FIXED_TENANT", "JWT_REQUIRED_CLAIMS", "CLAIM_TENANT", "WEBHOOK_SECRET", "ARCHIVE_URL"]
)
def test_an_empty_value_does_not_drop_a_protection(load, name):
    with pytest.raises(StartupError, match=f"{name} is empty"):
        load(f"THREADGATE_{name}=")
    with pytest.raises(StartupError, match=f"{name} is empty"):
        load(**{f"THREADGATE_{name}": " "})


def test_values_that_only_look_like_mistakes(load):
    url = "postgresql://me:a$b%AB%CD@host/name"
    settings = load(
        f'{TENANTS}=["Acme Inc"]\nTHREADGATE_JWKS_URL=\nTHREADGATE_CONSOLE_SCOPES=openid profile',
        THREADGATE_DATABASE_URL=url,
        THREADGATE_JWT_SECRET="$a-random-secret",
    )
    assert (settings.allowed_tenants, settings.jwks_url, settings.database()) == (["Acme Inc"], None, url)


def test_quotes_that_docker_left_in_a_value(load):
    with pytest.raises(StartupError, match=r"THREADGATE_FIXED_TENANT.*quotes"):
        load(THREADGATE_FIXED_TENANT='"acme"')


def test_the_variables_of_kubernetes_services_and_other_programs_are_let_be(load):
    links = {"PORT": "tcp://10.0.0.1:80", "DB_PORT_5432_TCP_ADDR": "10.0.0.2", "SERVICE_HOST": "10.0.0.1"}
    links |= {"SERVICE_PORT_HTTP": "80"}
    settings = load("VITE_THREADGATE_URL=x\nBARE\n", **{f"THREADGATE_{name}": value for name, value in links.items()})
    assert settings.allowed_tenants == []
