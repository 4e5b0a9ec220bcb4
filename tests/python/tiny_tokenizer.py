"""A byte-level tokenizer that tests make for themselves."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}{{ '<|start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|end|>\\n' }}{% endfor %}"
    "{{ '<|start|>assistant\\n' if add_generation_prompt }}"
)


def tiny_tokenizer(template=CHATML, *, bos=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|end|>", "<|start|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the tide turns the mill and the mill grinds user assistant"], trainer)
    opening = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(trim_offsets=True)] + [opening] * bos
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|end|>",
        bos_token="<s>" if bos else None,
        chat_template=template,
    )
