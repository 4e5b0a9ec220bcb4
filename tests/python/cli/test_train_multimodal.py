"""`tidemill train` on the folder of a multimodal model."""

import json

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from engine.multimodal_models import is_vision, multimodal_config, publish
from source_models import load_whole, tensors, write_files
from tiny_tokenizer import CHATML, tiny_tokenizer


def test_text_is_trained_with_the_processors_template_and_images_are_refused(train, out, tmp_path):
    tokenizer = tiny_tokenizer(None)
    tokenizer.add_tokens(["[IMG]"], special_tokens=True)
    config = multimodal_config("mistral3", vocab_size=len(tokenizer))
    config.image_token_index = len(tokenizer) - 1
    tokenizer.add_tokens(["<new>"])
    publish(source := tmp_path / "source", config)
    tokenizer.save_pretrained(source)
    write_files(source, {"chat_template.json": json.dumps({"chat_template": CHATML})})

    write_files(
        tmp_path, {"seen.jsonl": json.dumps({"prompt": "[IMG] What is it?", "completion": "A mill."})}
    )
    refusal = train(code=1, model=source, data=tmp_path / "seen.jsonl").err
    assert "the token [IMG] stands for an image" in refusal

    assert "through the chat template" in train(model=source, steps=2).err
    model = load_whole(AutoModelForImageTextToText, out / "model")
    assert len(model.lm_head.weight) == len(AutoTokenizer.from_pretrained(out / "model")) == len(tokenizer)
    before, after = tensors(source), tensors(out / "model")
    same = {
        key
        for key in before
        if before[key].dtype == after[key].dtype and torch.equal(before[key], after[key])
    }
    assert same == set(filter(is_vision, before))
    for name in ("chat_template.json", "preprocessor_config.json"):
        assert (out / "model" / name).read_bytes() == (source / name).read_bytes()
