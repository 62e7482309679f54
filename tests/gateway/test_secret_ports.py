"""A secret for a server on loopback must not reach a cell that listens in the server's place."""

from tests.support.network import SECRET, open_session, tcp_server, value_of


def test_no_secret_goes_to_a_port_on_which_a_cell_may_listen(tmp_path):
    with tcp_server(lambda *_: None) as site:
        host = f"localhost:{site.port}"

        def profile(ports):
            secrets = {"KEY": {"hosts": [host]}}
            return {"net": [host, f"ALLOW|tcp|127.0.0.1|{ports}|IN"], "secrets": secrets}

        profiles = {"there": profile("1024-"), "any": profile(0), "elsewhere": profile(1024)}
        code = f"import socket; socket.create_connection(('localhost', {site.port})).close()"
        with open_session(tmp_path, profiles, {"KEY": SECRET}, "there") as session:
            for name in ("there", "any"):
                refused = session.run(code, profile=name)
                assert refused.error.ename == "PermissionError"
                assert "lets a cell listen" in refused.denials[0].message
            value_of(session, code, "elsewhere")
