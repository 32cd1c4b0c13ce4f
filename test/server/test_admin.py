import openai
import pytest


def test_flushing_the_prefix_cache(tiny):
    def cached():
        return tiny.complete([9] * 100, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    cached()
    assert cached() > 0
    assert tiny.http.post("/flush_cache").status_code == 200
    assert cached() == 0


def test_one_model_by_its_name(tiny):
    [model] = tiny.openai.models.list()
    assert "/" in model.id and tiny.openai.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError, match="only model"):
        tiny.openai.models.retrieve("another")
