import base64
import contextlib
import datetime
import pickle

import grpc
import psutil
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import shardwire
from shardwire import AuthError, ConfigError, Tls
from support.cluster import Node, running
from support.commands import endpoint_of, fails, run, started, succeeds
from support.lanes import settled_on_transport
from support.programs import run_python
from support.scraping import metric, metrics_text
from support.wire import Wire

TOKEN, WRONG = "right-s3cret", "wrong-s3cret"
# A test that retried for this long would be ended by its own time limit.
PATIENT = {"timeout": 3600, "connect_timeout": 3600}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The path of a certificate or a key, by name."""
    folder, ca, other = tmp_path_factory.mktemp("tls"), trustme.CA(), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca")
    other.cert_pem.write_to_path(folder / "other-ca")
    for name, issued in {
        "server": ca.issue_cert("localhost", "127.0.0.1"),
        "named": ca.issue_cert("data.example"),
        "expired": ca.issue_cert("127.0.0.1", not_after=datetime.datetime(2020, 1, 1)),
        "client": ca.issue_cert("trainer"),
        "stranger": other.issue_cert("trainer"),
    }.items():
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return lambda name: folder / name


@pytest.fixture(scope="module")
def guarded(train_paths):
    with shardwire.serve({"train": train_paths}, token=TOKEN, metrics_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def mutual(train_paths, pem):
    """It demands a token too."""
    tls = {"tls_cert": pem("server"), "tls_key": pem("server.key"), "tls_client_ca": pem("ca")}
    with shardwire.serve({"train": train_paths}, token=TOKEN, **tls) as server:
        yield server


@pytest.fixture
def trainer(pem):
    return Tls(pem("ca"), pem("client"), pem("client.key"))


def test_the_right_token_reads_even_with_a_line_ending(transport, guarded, records):
    with shardwire.connect(guarded.endpoint, token=f"{TOKEN}\r\n") as source:
        assert list(settled_on_transport(source)) == records


@pytest.mark.parametrize(
    ("token", "pattern"),
    [(None, "demands a token"), (WRONG, "refused the token"), (TOKEN[:-1], "refused the token")],
)
def test_a_wrong_token_is_named_and_tried_only_once(guarded, token, pattern):
    before = metric(guarded.metrics_endpoint, "errors_total", kind="AuthError")
    with pytest.raises(AuthError, match=pattern) as caught:
        shardwire.connect(guarded.endpoint, token=token, **PATIENT)
    assert type(caught.value) is AuthError and guarded.endpoint in str(caught.value)
    assert metric(guarded.metrics_endpoint, "errors_total", kind="AuthError") == before + 1
    assert "s3cre" not in repr(caught.value) + metrics_text(guarded.metrics_endpoint)


@pytest.mark.parametrize(
    "method",
    [
        *(
            f"/shardwire.v1.Shardwire/{name}"
            for name in ("Describe", "Get", "Fetch", "Hint", "Stats")
        ),
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_every_call_demands_the_token(guarded, method):
    with Wire(guarded.endpoint) as wire, pytest.raises(grpc.RpcError) as caught:
        wire.channel.unary_unary(method)(b"", timeout=30)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_health_needs_no_token(guarded):
    assert succeeds("health", guarded.endpoint) == "serving\n"


def test_a_token_that_is_withdrawn_ends_a_running_source_at_once(
    transport, train_paths, tmp_path, records
):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"{TOKEN}\n{WRONG}\n", "utf-16", newline="\r\n")
    with running(Node(train_paths, "--token-file", tokens)) as [node]:
        kept, withdrawn = (
            shardwire.connect(node.endpoint, token=token, **PATIENT) for token in (TOKEN, WRONG)
        )
        assert list(settled_on_transport(withdrawn)) == records
        node.kill()
        tokens.write_text(TOKEN)
        node.start()
        with pytest.raises(AuthError, match="refused the token"):
            list(withdrawn)
        assert list(kept) == records


def test_a_token_from_the_environment_stays_out_of_the_pickle(
    transport, guarded, monkeypatch, tmp_path
):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    monkeypatch.setenv("SHARDWIRE_TOKEN_FILE", str(tmp_path / "token"))
    with shardwire.connect(guarded.endpoint) as source:
        first, pickled = settled_on_transport(source)[0], pickle.dumps(source)
    assert TOKEN.encode() not in pickled
    copy = settled_on_transport(pickle.loads(pickled))  # whose lane the next must not borrow
    assert copy[0] == first
    monkeypatch.delenv("SHARDWIRE_TOKEN_FILE")
    with pytest.raises(AuthError, match="demands a token"):
        pickle.loads(pickled)[0]


@pytest.mark.parametrize("token", ["", " \n", "s3cret\nmore", "s3crét", 7, "s3cret" * 1000])
def test_a_token_that_cannot_be_sent_is_refused_without_being_quoted(token):
    with pytest.raises(ConfigError, match="The token") as caught:
        shardwire.connect("127.0.0.1:1", token=token)
    assert "s3cr" not in str(caught.value)


def test_a_secret_in_the_place_of_its_file_is_not_quoted(pem, train_paths):
    assert TOKEN not in fails(2, "serve", train_paths, "--token-file", TOKEN)
    with pytest.raises(ConfigError, match=r"^The key file does not exist; check its path\.$"):
        Tls(None, pem("client"), base64.b64encode(pem("client.key").read_bytes()).decode())


def test_a_server_that_once_refused_does_not_end_a_later_outage(train_paths, tmp_path, records):
    (tmp_path / "token").write_text(WRONG)
    with running(Node(train_paths), Node(train_paths)) as (good, bad):
        bad.kill()
        source = shardwire.connect([good.endpoint, bad.endpoint], **PATIENT)
        bad.start(train_paths, "--token-file", tmp_path / "token")
        good.kill()
        good.launch()
        assert source[0] == records[0]


def test_a_server_whose_token_is_empty_does_not_start(train_paths, tmp_path):
    (tmp_path / "token").write_text("\n")
    assert "is empty" in fails(2, "serve", train_paths, "--token-file", tmp_path / "token")
    assert "is empty" in fails(2, "serve", train_paths, env={"SHARDWIRE_TOKEN": ""})
    assert "is empty" in fails(2, "serve", train_paths, env={"SHARDWIRE_TLS_CLIENT_CA": ""})


def test_the_most_talkative_log_holds_no_token(train_paths):
    arguments = "serve", train_paths, "--port", 0, "--log-level", "debug"
    with started(*arguments, env={"SHARDWIRE_TOKEN": TOKEN}) as server:
        endpoint = endpoint_of(server)
        assert "refused the token" in fails(1, "ls", endpoint, env={"SHARDWIRE_TOKEN": WRONG})
        assert "train" in succeeds("ls", endpoint, env={"SHARDWIRE_TOKEN": TOKEN})
        server.terminate()
        log = server.stderr.read().decode()
    assert "Turned away" in log and "s3cret" not in log


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_over_mutual_tls(mutual, trainer, records, start):
    code = """
        import multiprocessing, pickle, sys

        source = pickle.loads(bytes.fromhex(sys.argv[1]))
        with source.stream([[at] for at in range(len(source))], max_bytes=5000) as batches:
            next(batches)
            with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
                print(b"".join(pool.map(source.__getitem__, range(8), chunksize=1)).hex())
    """
    with shardwire.connect(mutual.endpoint, token=TOKEN, tls=trainer) as source:
        assert list(source) == records
        assert source.stats()["direct_fetches"] == 0
        assert "PRIVATE" not in repr(trainer) and TOKEN not in repr(source) + repr(mutual)
        output = run_python(code, pickle.dumps(source).hex(), start)
    assert output.strip() == b"".join(records[:8]).hex()


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        (None, "demands TLS"),
        (["ca"], "demands a client certificate"),
        (["ca", "stranger", "stranger.key"], "refused the client certificate"),
        (["other-ca", "client", "client.key"], "server's certificate is not trusted"),
        ([], "server's certificate is not trusted"),
    ],
)
def test_a_failed_handshake_says_which_certificate_is_wrong(mutual, pem, files, pattern):
    tls = files is not None and Tls(*map(pem, files))
    with pytest.raises(AuthError, match=pattern):
        shardwire.connect(mutual.endpoint, token=TOKEN, tls=tls, **PATIENT)


def test_there_is_no_lane_under_tls(mutual):
    listening = [c for c in psutil.Process(mutual.pid).net_connections() if c.status == "LISTEN"]
    assert [f"127.0.0.1:{each.laddr.port}" for each in listening] == [mutual.endpoint]


def test_a_certificate_does_not_stand_in_for_the_token(mutual, trainer):
    with pytest.raises(AuthError, match="demands a token"):
        shardwire.connect(mutual.endpoint, tls=trainer, **PATIENT)


def test_tls_never_falls_back_to_plain_text(server, trainer):
    with pytest.raises(AuthError, match="does not speak TLS"):
        shardwire.connect(server.endpoint, tls=trainer, **PATIENT)


def test_a_certificate_is_checked_against_the_name_that_was_written(train_paths, pem, records):
    identity = {"tls_cert": pem("named").read_text(), "tls_key": pem("named.key").read_bytes()}
    with shardwire.serve({"train": train_paths}, **identity) as server:
        by_name = server.endpoint.replace("127.0.0.1", "localhost")
        with pytest.raises(AuthError, match="not for 'localhost'"):
            shardwire.connect(by_name, tls=Tls(pem("ca")), **PATIENT)
        source = shardwire.connect(by_name, tls=Tls(pem("ca"), server_name="data.example"))
        assert source[3] == records[3]


def test_a_server_that_returns_with_an_expired_certificate_is_named(train_paths, pem, records):
    def flags(name):
        return train_paths, "--tls-cert", pem(name), "--tls-key", pem(f"{name}.key")

    with running(Node(*flags("server"))) as [node]:
        source = shardwire.connect(node.endpoint, tls=Tls(pem("ca")), **PATIENT)
        node.kill()
        node.start()
        assert source[0] == records[0]  # a restart is not taken for a refusal
        node.kill()
        node.start(*flags("expired"))
        with pytest.raises(AuthError, match="certificate has expired"):
            source[0]


def test_commands_take_credentials_as_flags_or_variables(mutual, pem, tmp_path, records):
    (tmp_path / "token").write_text(TOKEN)
    given = {
        "token-file": tmp_path / "token",
        "tls-ca": pem("ca"),
        "tls-client-cert": pem("client"),
        "tls-client-key": pem("client.key"),
    }
    flags = [f"--{flag}={path}" for flag, path in given.items()]
    env = {"SHARDWIRE_" + flag.upper().replace("-", "_"): str(v) for flag, v in given.items()}
    assert run("get", mutual.endpoint, 4, "--raw", *flags).stdout == records[4]
    assert "serving" in succeeds("ls", mutual.endpoint, env=env)
    assert mutual.endpoint in succeeds("top", mutual.endpoint, "--interval", 0.01, *flags)
    code = "import shardwire, sys; print(len(shardwire.connect(sys.argv[1])))"
    assert run_python(code, mutual.endpoint, env=env) == "5000\n"
    for command in ("ls", "health"):
        assert "demands TLS" in fails(1, command, mutual.endpoint)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_health_port_has_no_tls_and_no_records(train_paths, pem, workers):
    tls = "--tls-cert", pem("server"), "--tls-key", pem("server.key"), "--tls-client-ca", pem("ca")
    with started(
        "serve", train_paths, "--port=0", "--health-port=0", "--workers", workers, *tls
    ) as p:
        endpoint_of(p)
        probed = p.stdout.readline().decode().removeprefix("health on ").strip()
        env = {"SHARDWIRE_HEALTH_PORT": probed.rpartition(":")[2], "SHARDWIRE_TLS": "1"}
        assert succeeds("health", env=env) == "serving\n"
        assert "not a shardwire server" in fails(1, "get", probed, 0, "--timeout", 0.2)
        p.terminate()
        assert p.wait(30) == 0
    assert "is down" in fails(1, "health", env=env)


def test_files_that_grpc_could_not_use_are_named(pem, tmp_path):
    key = serialization.load_pem_private_key(pem("client.key").read_bytes(), None)
    (tmp_path / "locked").write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"word"),
        )
    )
    for arguments, pattern in [
        ([tmp_path / "gone"], "gone: No such file"),
        ([pem("client.key")], "no certificate in"),
        ([b"0\x82 DER"], "must be in PEM format"),
        ([None, pem("client")], "give both"),
        ([None, pem("client.key"), pem("client")], "no certificate in"),
        ([None, pem("client"), pem("server.key")], "mismatch"),
        ([None, pem("client"), tmp_path / "locked"], "passphrase"),
    ]:
        with pytest.raises(ConfigError, match=pattern):
            Tls(*arguments)


def test_pem_files_that_were_saved_on_windows_work(mutual, pem, tmp_path, records):
    for name in ("ca", "client", "client.key"):
        (tmp_path / name).write_text(pem(name).read_text(), "utf-8-sig", newline="\r\n")
    tls = Tls(tmp_path / "ca", tmp_path / "client", tmp_path / "client.key")
    assert shardwire.connect(mutual.endpoint, token=TOKEN, tls=tls)[1] == records[1]


@pytest.mark.parametrize("name", ["SHARDWIRE_TOKEN", "SHARDWIRE_TOKEN_FILE"])
def test_serve_takes_its_credentials_from_the_environment(
    train_paths, pem, trainer, tmp_path, records, name
):
    (tmp_path / "token").write_text(TOKEN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name, str(tmp_path / "token") if "FILE" in name else TOKEN)
        for variable, file in {"CERT": "server", "KEY": "server.key", "CLIENT_CA": "ca"}.items():
            patch.setenv(f"SHARDWIRE_TLS_{variable}", str(pem(file)))
        server = shardwire.serve({"train": train_paths}, allow_anonymous=True)
        patch.setenv(name, "")
        with pytest.raises(ConfigError, match=f"{name} is empty"):
            shardwire.serve({"train": train_paths})
    with server:
        assert shardwire.connect(server.endpoint, token=TOKEN, tls=trainer)[2] == records[2]
        with pytest.raises(AuthError, match="demands a token"):
            shardwire.connect(server.endpoint, tls=trainer)
        with pytest.raises(AuthError, match="demands a client certificate"):
            shardwire.connect(server.endpoint, token=TOKEN, tls=Tls(pem("ca")))


def test_a_comment_in_a_token_file_is_no_token(train_paths, tmp_path, records):
    file = tmp_path / "tokens"
    file.write_text(f"# tokens\n  #{WRONG}\n{TOKEN}  # Zoë's\nsec#ond\n", "utf-8-sig")
    with shardwire.serve({"train": train_paths}, token_file=file) as server:
        for access in ({"token_file": file}, {"token": TOKEN}, {"token": "sec#ond"}):
            assert shardwire.connect(server.endpoint, **access)[2] == records[2]
        for token in ("# tokens", f"#{WRONG}", WRONG, "sec"):
            with pytest.raises(AuthError, match="refused the token"):
                shardwire.connect(server.endpoint, token=token)
    file.write_text("# put the token here\n")
    with pytest.raises(ConfigError, match="only # comments"):
        shardwire.serve({"train": train_paths}, token_file=file)


def test_a_token_file_is_pickled_as_its_path(guarded, tmp_path, records):
    (tmp_path / "token").write_text(TOKEN)
    with contextlib.chdir(tmp_path):
        pickled = pickle.dumps(shardwire.connect(guarded.endpoint, token_file="token"))
    assert TOKEN.encode() not in pickled
    assert pickle.loads(pickled)[2] == records[2]
    (tmp_path / "token").write_text(WRONG)
    with pytest.raises(AuthError, match="refused the token"):
        pickle.loads(pickled)[2]


def test_credentials_that_make_no_sense_are_named(dead, monkeypatch):
    for arguments, pattern in [
        ({"token": TOKEN, "token_file": "token"}, "not both"),
        ({"token_file": TOKEN}, r"^The token file does not exist; check its path\.$"),
        ({"token_file": 0}, "token_file is a path"),
    ]:
        with pytest.raises(ConfigError, match=pattern):
            shardwire.connect(dead, **arguments)
    monkeypatch.setenv("SHARDWIRE_TLS", "required")
    with pytest.raises(ConfigError, match="SHARDWIRE_TLS must be 1 or 0"):
        shardwire.connect(dead)
