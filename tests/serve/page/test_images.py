"""The page, before a model that reads images."""

import pytest

from jaxinfer import AsyncLLM
from tests.pictures import VISION, noise, saved
from tests.serve.live import LiveServer
from tests.serve.page.using import button, expect, send

pytestmark = pytest.mark.slow


def file(name, content):
    return {"name": name, "mimeType": "image/png", "buffer": content}


def test_an_attached_image_is_sent_shown_and_kept(visit):
    options = {"enforce_eager": True, "max_num_seqs": 1, "max_model_len": 128}
    with (
        AsyncLLM(VISION / "gemma3", **options) as llm,
        LiveServer(llm, override_generation_config={"max_tokens": 3}) as server,
    ):
        page = visit(server)
        with page.expect_file_chooser() as chooser:
            button(page, "Image").click()
        chooser.value.set_files(
            [file("a.png", saved(noise(90, 50))), file("b.png", saved(noise(9, 9))), file("c.png", b"?")]
        )
        expect(page.get_by_text("c.png is not an image")).to_be_visible()
        button(page, "Remove image").last.click()
        expect(page.locator("#attached img")).to_have_count(1)
        expect(send(page, "Hi").locator("footer")).to_contain_text("3 tokens")

        text_alone = llm.encode_chat([{"role": "user", "content": "Hi"}])
        assert llm.stats().prompt_tokens_total > len(text_alone) + 25
        page.reload()
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 90)


def test_a_text_model_offers_no_images(visit, server):
    page = visit(server)
    expect(page.locator("#state")).to_have_text("online")
    expect(button(page, "Image")).to_be_hidden()
