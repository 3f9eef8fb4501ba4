import json

import httpx
import peft
import pytest
import runs
import servers
import tinker
import tinker_clients as clients
import tiny
from click.testing import CliRunner
from tinker.cli.__main__ import main_cli
from tinker_clients import PROBE, User, close_to, sampler_logprobs, train, trainer_logprobs

from treadle.server.tinker_api import records

served, user = clients.served, clients.user


@pytest.mark.slow
def test_a_checkpoint_survives_sigkill_and_resumes_exactly(tiny_folder, tmp_path):
    with clients.serving(tiny_folder, tmp_path, servers.in_process) as served:
        user = User(served)
        trainer = user.trainer(rank=3, train_attn=False, user_metadata={"topic": "x"})
        train(trainer, 0, 1)
        path, saved = trainer.save_state("two").result().path, trainer_logprobs(trainer)
        expected = train(trainer, 2, 3)
        user.close("success").result()  # Or its heartbeat would go on calling a port that is no longer ours.
    with clients.serving(tiny_folder, tmp_path) as served, User(served, user.key) as user:
        assert user.rest.get_training_run_by_tinker_path(path).result().user_metadata == {"topic": "x"}
        info = user.rest.get_weights_info_by_tinker_path(path).result()
        assert (info.lora_rank, info.train_attn, info.train_mlp, info.train_unembed) == (3, False, True, True)
        assert sampler_logprobs(user.create_sampling_client(path).result()) == close_to(saved)
        resumed = train(user.create_training_client_from_state_with_optimizer(path).result(), 2, 3)
        restarted = train(user.create_training_client_from_state(path).result(), 2, 3)
        assert resumed == [pytest.approx(step) for step in expected]
        assert restarted[0] == pytest.approx(expected[0])
        assert restarted[1] != pytest.approx(expected[1])


def test_listing_overwriting_expiring_and_deleting(user):
    trainer, rest = user.trainer(), user.rest
    state = trainer.save_state("a", user_metadata={"step": "1"}).result().path
    weights = trainer.save_weights_for_sampler("a", ttl_seconds=3600).result().path
    with pytest.raises(tinker.RequestFailedError, match="exists already"):
        trainer.save_state("a").result()
    with pytest.raises(tinker.RequestFailedError, match="no optimizer"):
        user.create_training_client_from_state_with_optimizer(weights).result()

    def listed():
        return {each.tinker_path: each for each in rest.list_checkpoints(trainer.model_id).result().checkpoints}

    found = listed()
    assert (found[state].checkpoint_type, found[state].user_metadata) == ("training", {"step": "1"})
    assert (found[weights].expires_at - found[weights].time).total_seconds() == pytest.approx(3600, abs=1)
    page = rest.list_user_checkpoints(limit=1, offset=1).result()
    assert ([each.tinker_path for each in page.checkpoints], page.cursor.total_count) == ([state], 2)
    (run,) = rest.list_training_runs().result().training_runs
    assert (run.last_checkpoint.tinker_path, run.last_sampler_checkpoint.tinker_path) == (state, weights)
    (session,) = rest.list_sessions().result().sessions
    assert rest.get_session(session).result().training_run_ids == [trainer.model_id]

    train(trainer, 0)
    trainer.save_state("a", overwrite=True).result()
    sampler = user.create_sampling_client(state).result()
    assert sampler_logprobs(sampler) == close_to(trainer_logprobs(trainer))
    rest.set_checkpoint_ttl_from_tinker_path(weights, None).result()
    assert listed()[weights].expires_at is None
    rest.set_checkpoint_ttl_from_tinker_path(weights, 1).result()
    rest.delete_checkpoint_from_tinker_path(state).result()
    runs.wait_until(lambda: not listed())
    with pytest.raises(tinker.RequestFailedError, match="gone"):
        sampler_logprobs(sampler)
    with pytest.raises(tinker.BadRequestError, match="publish is not supported"):
        rest.publish_checkpoint_from_tinker_path(state).result()


def test_the_tinker_command_downloads_each_kind_as_an_adapter_that_peft_loads(user, tmp_path):
    def command(*arguments):
        result = CliRunner().invoke(main_cli, arguments, env={"TINKER_API_KEY": user.key}, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    trainer = user.trainer()
    train(trainer, 0)
    for save in trainer.save_state, trainer.save_weights_for_sampler, trainer.save_weights_external:
        folder = tmp_path / save.__name__
        command("checkpoint", "download", save("last").result().path, "--output", str(folder))
        model = peft.PeftModel.from_pretrained(tiny.oracle(user.served.model), next(folder.iterdir()))
        assert tiny.oracle_logprobs(model, PROBE)[1:].tolist() == close_to(trainer_logprobs(trainer))
    assert len(json.loads(command("--format", "json", "checkpoint", "list"))["checkpoints"]) == 3
    assert trainer.model_id in command("--format", "json", "run", "list")


def test_a_server_that_rounds_its_model_gives_no_adapter_for_peft(tiny_folder, tmp_path):
    with clients.serving(tiny_folder, tmp_path, quantize="int8") as served, clients.User(served) as user:
        path = user.trainer().save_weights_external("a").result().path
        with pytest.raises(tinker.TinkerError, match="rounds its model to int8"):
            user.rest.get_external_weights_urls(path).result()


def test_a_link_opens_one_file_until_it_expires(user, monkeypatch):
    path = user.trainer().save_weights_external("a").result().path

    def link():
        return user.rest.get_external_weights_urls(path).result().urls["adapter_config.json"]

    url = link()
    assert httpx.get(url).json()["r"] == 4
    monkeypatch.setattr(records, "LINK_SECONDS", -1)
    wrong = link(), url[:-1], url.replace("expires=", "expires=1"), url.replace("adapter_config", "checkpoint")
    assert {httpx.get(each).status_code for each in wrong} == {404}
    user.rest.delete_checkpoint_from_tinker_path(path).result()
    assert httpx.get(url).status_code == 404
