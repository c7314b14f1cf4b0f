"""Weights & Biases, offline or with a stand-in for its server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from cases import INTERRUPTIBLE, PPO, WALK
from comparing import differences, only_run, progress, status
from stable_baselines3.common.callbacks import BaseCallback


@pytest.fixture(autouse=True)
def keeping_wandb_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


@pytest.mark.slow
def test_wandb_gets_one_run_across_a_resume(interrupt, train):
    case, logging = [*PPO, *WALK, INTERRUPTIBLE], ["wandb.project=test", "wandb.mode=offline"]
    interrupt(200, *case, *logging)
    run = train(*case, *logging)

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run / 'wandb_id.txt').read_text()}.wandb"}
    steps = [row["time/total_timesteps"] for row in logged_rows(run)]
    assert steps == [int(row["time/total_timesteps"]) for row in progress(run)]
    assert differences(run, train(*case, out="unlogged")) == []


class LogsToWandb(BaseCallback):
    def _on_step(self):
        import wandb

        for _ in range(4):  # more rows than transitions
            wandb.log({"mine": self.n_calls})
        return True


@pytest.mark.slow
def test_a_callbacks_wandb_log_costs_no_rows(train):
    mine = f"+callbacks.mine._target_={__name__}.LogsToWandb"
    run = train(*PPO, *WALK, mine, "total_timesteps=96", "wandb.project=test", "wandb.mode=offline")
    rows = logged_rows(run)
    assert [
        row["time/total_timesteps"] for row in rows if "rollout/ep_rew_mean" in row or "time/fps" in row
    ] == [48, 96]
    assert sum("mine" in row for row in rows) == 4 * 32


def test_no_error_of_wandbs_ends_a_run(train, monkeypatch, capsys):
    import wandb

    def fail(*args, **kwargs):
        raise wandb.errors.CommError("the service is gone")

    def init(mode, **settings):
        return (
            fail()
            if mode != "offline"
            else SimpleNamespace(resumed=False, define_metric=fail, log=fail, finish=fail)
        )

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


def logged_rows(run):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = [Record.FromString(data) for file in files for data in wandb_records(file.read_bytes())]
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]


def wandb_records(content):
    """The file is a LevelDB log: after a 7-byte header, records in pieces that fit blocks of 32 KiB."""
    position, record = 7, b""
    while position < len(content):
        if (left := -position % 32_768) < 7:
            position += left
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        record += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield record
            record = b""
