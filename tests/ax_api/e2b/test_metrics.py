"""The endpoint's process counts, and the server is scraped."""

import httpx
import pytest

from tests.system.test_metrics import Scrape


def test_replies_are_counted_by_kind_and_outcome(e2b_env, cluster):
    before = Scrape(cluster)
    with e2b_env.Sandbox.create() as sandbox:
        sandbox.commands.run("true")
        with pytest.raises(e2b_env.NotFoundException):
            sandbox.files.read("absent")
    assert not e2b_env.Template.exists("absent")
    assert httpx.get(f"{e2b_env.ConnectionConfig().api_url}/volumes", trust_env=False).status_code == 501
    after = Scrape(cluster)
    grown = {
        tuple(each.labels[name] for name in ("kind", "outcome")): more
        for each in after.samples
        if each.name == "ax_e2b_requests_total" and (more := each.value - before(each.name, **each.labels))
    }
    assert grown == {
        ("sandboxes", "ok"): 2,
        ("sandboxes", "failed"): 1,
        ("commands", "ok"): 1,
        ("files", "refused"): 1,
        ("templates", "refused"): 1,
    }
    assert after("ax_image_cache_images") >= 2 and after("ax_image_cache_layers") >= 1
