"""Weights & Biases, offline or with a stand-in for its server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from cases import INTERRUPTIBLE, PPO, WALK
from comparing import differences, only_run, progress, status


@pytest.fixture(autouse=True)
def keeping_wandb_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


@pytest.mark.slow
def test_wandb_gets_one_run_across_a_resume(interrupt, train):
    from wandb.proto.wandb_internal_pb2 import Record

    case, logging = [*PPO, *WALK, INTERRUPTIBLE], ["wandb.project=test", "wandb.mode=offline"]
    interrupt(200, *case, *logging)
    run = train(*case, *logging)

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run / 'wandb_id.txt').read_text()}.wandb"}
    records = [Record.FromString(data) for file in files for data in wandb_records(file.read_bytes())]
    steps = [record.history.step.num for record in records if record.HasField("history")]
    assert steps == [int(row["time/total_timesteps"]) for row in progress(run)]
    assert differences(run, train(*case, out="unlogged")) == []


def test_no_error_of_wandbs_ends_a_run(train, monkeypatch, capsys):
    import wandb

    def fail(*args, **kwargs):
        raise wandb.errors.CommError("the service is gone")

    def init(mode, **settings):
        return fail() if mode != "offline" else SimpleNamespace(step=0, log=fail, finish=fail)

    monkeypatch.setattr(wandb, "init", init)
    assert status(train(*PPO, *WALK, "wandb.project=test"))["state"] == "finished"
    warnings = capsys.readouterr().err
    assert "goes on offline" in warnings and warnings.count("may lack some of its scalars") == 1


class RefusesUploads(BaseHTTPRequestHandler):
    """Lets a run start, and is unavailable for everything that follows."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        project = {"id": "1", "name": "test", "entity": {"id": "1", "name": "lab"}}
        run = {"id": "1", "name": "run", "displayName": "run", "project": project}
        data = {"viewer": {"id": "1", "entity": "lab", "username": "me"}, "upsertBucket": {"bucket": run}}
        self.send_response(200 if self.path == "/graphql" else 503)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_server_that_has_gone_does_not_hold_up_an_interrupted_run(start, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusesUploads) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("SIGNAL_AT", "200")
        command = start(*PPO, *WALK, INTERRUPTIBLE, "wandb.project=test")
        code = command.wait(120)
        server.shutdown()
    assert code == 143 and "may lack some of its scalars" in command.output, command.output
    assert status(only_run(tmp_path / "outputs"))["state"] == "interrupted"


def wandb_records(content):
    """The file is a LevelDB log. These are small enough to fit in its first block, after a 7-byte header."""
    position = 7
    while position < len(content):
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        yield content[position + 7 : position + 7 + length]
        position += 7 + length
