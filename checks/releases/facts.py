"""What the makers publish for each release, apart from its config, which is in configs.json."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollout.text.parsers.calls import deepseek_marks

CONFIGS = json.loads(Path(__file__).with_name("configs.json").read_text())
THOUGHT, ARGUMENTS = "I should look it up.", '{"city": "Oslo"}'


@dataclass(frozen=True)
class ChatFormat:
    template: str  # the name of TRL's copy, or the source
    tokens: dict[int, str]  # by published id. The first is the tokenizer's end of sequence.
    ends: tuple[int, ...]  # in generation_config.json
    reply: str  # as the model writes it, to its end token: a call, if there is a parser
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    keeps_reasoning: bool = True  # its template shows it again before a tool's result
    shows_tools: bool = True  # otherwise users give the server a template that does
    template_file: str = "tokenizer_config.json"
    variables: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Release:
    chat: ChatFormat
    experts: str = "apart"  # or "fused", "transposed" or "mixtral"
    renames: tuple[tuple[str, str], ...] = ()  # from the live model's names
    quantised: str = r"layers\.\d+\..*(proj|mqa|proj_qkvz?|proj_z)(\.weight)?$"  # outside a tower
    stores_tied_head: bool = False
    has_own_head: bool = False  # although transformers reads its config as tied
    totals: tuple[int, int] | None = None  # the published files' tensors, and their elements


_QWEN_IDS = {151645: "<|im_end|>", 151643: "<|endoftext|>", 151655: "<|image_pad|>"}
_JSON_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>'
_TAGGED_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
    "</tool_call><|im_end|>"
)
QWEN = ChatFormat("qwen2_5", _QWEN_IDS, (151645, 151643), _JSON_CALL, "qwen")
QWEN3 = replace(
    QWEN,
    template="qwen3",
    reply=f"<think>\n{THOUGHT}\n</think>\n\n{_JSON_CALL}",
    reasoning_parser="qwen3",
)
QWEN3_VL = replace(QWEN, template="qwen3_vl", template_file="chat_template.json")
QWEN2_5_VL = replace(QWEN3_VL, template="qwen2_5_vl", reply="Sunny.<|im_end|>", tool_parser=None)
QWEN3_5 = ChatFormat(
    "qwen3_5_think",
    {248046: "<|im_end|>", 248044: "<|endoftext|>", 248056: "<|image_pad|>"},
    (),
    f"{THOUGHT}\n</think>\n\n{_TAGGED_CALL}",
    "qwen3_coder",
    "qwen3",
    template_file="chat_template.jinja",
)
LLAMA = ChatFormat(
    "llama3_1",
    {128009: "<|eot_id|>", 128008: "<|eom_id|>", 128001: "<|end_of_text|>"},
    (128001, 128008, 128009),
    f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}<|eom_id|>',
    "llama3",
)
MISTRAL = ChatFormat("mistral", {2: "</s>", 1: "<s>", 10: "[IMG]"}, (2,), "Sunny.</s>")
MISTRAL3 = replace(
    MISTRAL,
    template="mistral_medium_3_5",
    reply=f"[THINK]{THOUGHT}[/THINK][TOOL_CALLS]weather[ARGS]{ARGUMENTS}</s>",
    tool_parser="mistral",
    reasoning_parser="mistral",
    template_file="chat_template.jinja",
)
GLM4_5 = ChatFormat(
    "glm4moe",
    {151329: "<|endoftext|>", 151336: "<|user|>", 151338: "<|observation|>"},
    (151329, 151336, 151338),
    f"\n<think>{THOUGHT}</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n"
    "<arg_value>Oslo</arg_value>\n</tool_call><|observation|>",
    "glm45",
    "glm45",
    template_file="chat_template.jinja",
)
GLM4_7 = replace(
    GLM4_5,
    template="glm4_7",
    tokens={154820: "<|endoftext|>", 154827: "<|user|>", 154829: "<|observation|>"},
    ends=(154820, 154827, 154829),
    reply=GLM4_5.reply.replace("\n", "").removeprefix("<think>"),
    tool_parser="glm47",
)
_DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"


def _deepseek_call(inner):
    marks = f"[tool calls begin][tool call begin]{inner}[tool call end][tool calls end]"
    return deepseek_marks(marks) + _DEEPSEEK_END


DEEPSEEK_R1 = ChatFormat(
    "deepseekv3",
    {1: _DEEPSEEK_END},
    (1,),
    f"{THOUGHT}\n</think>\n\n"
    + _deepseek_call(f"function[tool sep]weather\n```json\n{ARGUMENTS}\n```"),
    "deepseekv3",
    "deepseek-r1",
    keeps_reasoning=False,
    shows_tools=False,
)
DEEPSEEK_V3_1 = replace(
    DEEPSEEK_R1,
    template="deepseekv3_v5",
    reply=f"{THOUGHT}</think>" + _deepseek_call(f"weather[tool sep]{ARGUMENTS}"),
    tool_parser="deepseekv31",
    reasoning_parser="deepseek-v3",
    variables={"thinking": True},
)
_KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>%s<|tool_call_argument_begin|>%s"
    "<|tool_call_end|><|tool_calls_section_end|>"
)
KIMI = ChatFormat(
    # TRL has no copy, so this one has only Kimi's marks and their order.
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}"
    "{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}.get(m.role, '<|im_system|>') }}"
    "{{ m.role }}<|im_middle|>{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}"
    "{{ m.content or '' }}{% for c in m.tool_calls %}"
    + _KIMI_CALL
    % ("{{ c.id }}", "{{ c.function.arguments | tojson }}")
    + "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}",
    {163585: "[EOS]", 163586: "<|im_end|>"},
    (163586,),
    _KIMI_CALL % ("functions.weather:0", ARGUMENTS) + "<|im_end|>",
    "kimi_k2",
    template_file="chat_template.jinja",
)
KIMI_THINKING = replace(
    KIMI, reply=f"<think>{THOUGHT}</think>{KIMI.reply}", reasoning_parser="kimi_k2"
)
GPT_OSS = ChatFormat(
    "gptoss",
    {200002: "<|return|>", 199999: "<|endoftext|>", 200012: "<|call|>"},
    (200002, 199999, 200012),
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "gpt-oss",
    "gpt-oss",
    template_file="chat_template.jinja",
)
GEMMA = ChatFormat(
    "gemma3",
    {1: "<eos>", 106: "<end_of_turn>", 262144: "<image_soft_token>"},
    (),  # so that the config's own list is what ends a turn
    "Sunny.<end_of_turn>",
    template_file="chat_template.json",
)

_TEXT_FIRST = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.(?=vision_tower|multi_modal)", ""),
)
_SIGLIP = (r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
_QWEN2_5_VL = ((r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual."))
RELEASES = {
    "Llama-3.1-8B-Instruct": Release(LLAMA),
    "Mistral-7B-Instruct-v0.3": Release(MISTRAL),
    "Mixtral-8x7B-v0.1": Release(MISTRAL, "mixtral"),
    "Mistral-Small-3.1-24B-Instruct": Release(
        replace(MISTRAL3, template_file="chat_template.json"),
        renames=_TEXT_FIRST,
        has_own_head=True,
    ),
    "Devstral-Small-2-24B-Instruct": Release(MISTRAL3, renames=_TEXT_FIRST),
    "Qwen2.5-7B-Instruct": Release(QWEN),
    "Qwen2.5-VL-7B-Instruct": Release(QWEN2_5_VL, renames=_QWEN2_5_VL),
    "Qwen3-0.6B": Release(QWEN3, stores_tied_head=True, totals=(311, 751_632_384)),
    "Qwen3-30B-A3B-FP8": Release(QWEN3),
    "Qwen3-Coder-480B-A35B-Instruct": Release(
        replace(QWEN, template="qwen3_coder", reply=_TAGGED_CALL, tool_parser="qwen3_coder")
    ),
    "Qwen3-VL-8B-Instruct": Release(QWEN3_VL),
    "Qwen3-VL-30B-A3B-Instruct": Release(QWEN3_VL, "transposed", totals=(882, 31_070_754_032)),
    "Qwen3-VL-30B-A3B-Instruct-FP8": Release(QWEN3_VL, "transposed"),
    "Qwen3-Next-80B-A3B-Instruct-FP8": Release(replace(QWEN, template="qwen3_instruct_2507")),
    "Qwen3.5-27B": Release(QWEN3_5),
    "Qwen3.5-35B-A3B": Release(QWEN3_5, "fused"),
    "Qwen3.5-35B-A3B-FP8": Release(QWEN3_5),
    "Qwen3.6-27B": Release(replace(QWEN3_5, template="qwen3_6")),
    "GLM-4.5-Air-FP8": Release(GLM4_5),
    "GLM-4.7-Flash": Release(GLM4_7, totals=(9703, 31_221_488_576)),
    "DeepSeek-R1": Release(DEEPSEEK_R1),
    "DeepSeek-V3.1": Release(DEEPSEEK_V3_1),
    "Kimi-K2-Instruct": Release(KIMI),
    "Kimi-K2-Thinking": Release(KIMI_THINKING, quantised=r"\.experts\."),
    "gpt-oss-20b": Release(
        GPT_OSS, "fused", quantised=r"\.experts\.\w+_proj$", totals=(459, 11_956_805_184)
    ),
    "gemma-3-4b-it": Release(GEMMA, renames=(*_TEXT_FIRST, _SIGLIP)),
}
