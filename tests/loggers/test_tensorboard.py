"""What a real TensorBoard server makes of the HParams and of the videos."""

import io
import json
from urllib.request import Request, urlopen

import pytest
from cases import PPO, SAC, WALK
from comparing import contents
from PIL import Image
from processes import wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.mark.slow
def test_the_hparams_tab_opens_on_what_was_set_and_on_the_scores(train, tmp_path):
    short = [*WALK, "total_timesteps=50"]
    for case in (PPO, SAC):
        train(*case, *short)
    from tensorboard import program

    board = program.TensorBoard()
    board.configure(
        ["", f"--logdir={tmp_path / 'outputs'}", "--port=0", "--load_fast=false", "--reload_interval=0"]
    )
    url = board.launch() + "data/plugin/hparams/"

    def ask(route, **body):
        request = Request(url + route, json.dumps(body).encode(), {"Content-Type": "text/plain"})
        return json.load(urlopen(request))

    statuses = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
    wait_until(lambda: len(ask("session_groups", **statuses)["sessionGroups"]) == 2)
    experiment = ask("experiment")
    assert {"env.id", "algo.name", "swept"} < {each["name"] for each in experiment["hparamInfos"][:5]}
    assert experiment["metricInfos"][0]["name"]["tag"] == "eval/mean_reward"
    numeric = [each["name"] for each in experiment["hparamInfos"] if each["type"] == "DATA_TYPE_FLOAT64"]
    filters = [{"hparam": name, "filterInterval": {"minValue": -1e9, "maxValue": 1e9}} for name in numeric]
    groups = ask("session_groups", colParams=filters, **statuses)["sessionGroups"]
    assert len(groups) == 2 and all("total_timesteps=50" in group["hparams"]["swept"] for group in groups)


@pytest.mark.slow
def test_each_evaluation_leaves_a_video_and_nothing_else_changes(train):
    case = [*PPO, "env.id=toys.FilmedWalk", "total_timesteps=200"]
    recorded, plain = train(*case, "callbacks.eval.video=true"), train(*case, out="plain")
    images = EventAccumulator(str(recorded / "tb")).Reload().Images("eval/video")
    assert [(each.step, Image.open(io.BytesIO(each.encoded_image_string)).n_frames) for each in images] == [
        (144, 17),
        (240, 17),
    ]
    ours, theirs = contents(recorded), contents(plain)
    assert recorded.name == plain.name and all(
        ours[key] == theirs[key] for key in ("final", "evaluations", "best.json")
    )
