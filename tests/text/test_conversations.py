"""Any conversation reaches the model whole, through any template."""

import itertools
import json
import re
from functools import cache

import pytest
import transformers
from chat_templates import every_template, folder_for, sources, tokenizer_for
from hypothesis import given, settings
from hypothesis import strategies as st
from tooling import CLOCK, WEATHER

from paddock.contract.errors import RequestError
from paddock.controller.api.openai.requests import ChatBody
from paddock.controller.setting_definitions import DEFINITIONS, parse
from paddock.text.chats.template import ChatTemplate
from paddock.text.conversation import ChatOptions, Conversation, Tool, make_message
from paddock.text.detokenizer import decode
from paddock.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
TOOLS = [
    {"type": "function", "function": one}
    for one in (
        WEATHER,
        CLOCK | {"description": "Tells the time.", "parameters": WEATHER["parameters"]},
    )
]
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
# A letter is a role. `c` is a call, `p` three, `b` one beside text, and `x` one cut short.
SHAPES = [
    *("su", "ssu", "sdu", "suasu", "uus", "uu", "au", "sau", "uaau"),
    *("suct", "uptttu", "supttt", "uxt", "uxu", "ubtau", "subtbt", "uctct", "uctsu"),
]


def conversation(shape):
    """Its messages, and the words that must reach the model."""
    messages, words, unanswered = [], [], []

    def word():
        words.append(f"w{len(words)}rd")
        return words[-1]

    for letter in shape:
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": word()})
        elif letter == "t":
            answered = unanswered.pop(0) if unanswered else "call_none"
            messages.append({"role": "tool", "content": word(), "tool_call_id": answered})
        else:
            calls = []
            for name in ["weather", "clock", "weather"][: 3 if letter == "p" else 1]:
                arguments = '{"city": "' + word() if letter == "x" else {"city": word()}
                function = {"name": name, "arguments": arguments}
                calls.append({"id": f"call_{len(words)}", "type": "function", "function": function})
            unanswered = [call["id"] for call in calls]
            content = word() if letter == "b" else ""
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
    return messages, words


def prompt(name, messages, tools):
    chat = ChatBody.parse({"messages": messages, "tools": tools}).to_conversation()
    ids = tokenizer_for(name).encode_chat(chat)
    return ids, decode(tokenizer_for(name).vocabulary, ids)


@cache
def oracle(name):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder_for(name))


def theirs(name, messages, tools):
    """Empty if transformers refuses it."""
    if '"developer"' not in sources()[name].replace("'", '"'):
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    try:
        return oracle(name).apply_chat_template(
            messages, tools or None, add_generation_prompt=True, tokenize=False
        )
    except Exception:
        return ""


def check(name, shape, tools):
    messages, words = conversation(shape)
    ids, text = prompt(name, messages, tools)
    words += ["Gives the forecast.", "Tells the time."] * bool(tools)
    words += [call["function"]["name"] for m in messages for call in m.get("tool_calls", ())]
    assert [word for word in words if word not in text] == [], text
    expected = theirs(name, messages, tools)
    calls = sum(len(one.get("tool_calls", ())) for one in messages)
    names = expected.count("weather") + expected.count("clock")
    if all(word in expected for word in words) and names >= calls + len(tools):
        assert text == expected
        assert ids == oracle(name).encode(expected, add_special_tokens=False)


@pytest.mark.parametrize("name", every_template())
def test_ordinary_conversations_are_whole_and_change_only_if_they_must(name):
    for shape, tools in itertools.product(SHAPES, ([], TOOLS)):
        check(name, shape, tools)


@pytest.mark.parametrize("name", every_template())
@settings(max_examples=40)
@given(st.text("sduuaacpbxttt", min_size=1, max_size=14), st.booleans())
def test_so_is_any_other(name, shape, has_tools):
    check(name, shape, TOOLS * has_tools)


# The templates that rewrite their history, and how many of the loop's prompts come before that.
REWRITING = {
    "istral": 4,  # moves its tools to the last question
    "DeepSeek-V": 4,  # moves a late system turn to the top
    "gpt-oss": 5,  # drops the text beside calls, once there is an answer
}


@pytest.mark.parametrize("name", [one for one in every_template() if one != "last-turn-only"])
def test_an_agents_next_prompt_starts_with_its_last(name):
    """Up to the opening of the answer, which a template may write otherwise in its history."""
    loop = ["ssu", "ssubt", "ssubtpttt", "ssubtptttxt", "ssubtptttxtsct", "ssubtptttxtsctauu"]
    loop = loop[: next((n for sign, n in REWRITING.items() if sign in name), None)]
    prompts = [prompt(name, conversation(shape)[0], TOOLS)[1] for shape in loop]
    for shape, earlier, later in zip(loop, prompts, prompts[1:], strict=False):
        last = conversation(shape)[1][-1]
        kept = earlier[: earlier.rindex(last) + len(last)]
        # Many take the thoughts out of the turns before the last question.
        if len(shape) > len(loop[2]):
            kept, later = (re.sub(r"\s|</?think>", "", text) for text in (kept, later))
        assert later.startswith(kept), shape


SCHEMAS = [
    {"level": {"type": "integer", "enum": [1, 2], "default": 1, "description": "w0rd"}},
    {
        "description": {"type": "string", "description": "w0rd"},
        "type": {"type": ["string", "null"]},
    },
    {"a": {"$ref": "#/$defs/Inner"}, "b": True, "c": {"oneOf": [{"const": 1}], "default": None}},
    {"a": {"type": "array"}, "b": {"type": "object", "additionalProperties": True}, "c": {}},
]


@pytest.mark.parametrize("name", every_template())
def test_no_schema_is_refused_and_no_description_is_lost(name):
    inner = {"type": "object", "properties": {"b": {"type": "string", "description": "w1rd"}}}
    for listed in SCHEMAS:
        parameters = {"type": "object", "properties": listed, "$defs": {"Inner": inner}}
        tools = [{"type": "function", "function": {"name": "act", "parameters": parameters}}]
        _, text = prompt(name, [{"role": "user", "content": "Hi"}], [*tools, {"name": "bare"}])
        assert all(word in text for word in re.findall(r"w\drd|bare", f"{parameters} bare")), text


def said(name, *messages):
    return prompt(name, list(messages), TOOLS)[1].partition("w0rd")[2]


def test_a_late_system_turn_keeps_its_place_and_text_stays_before_its_call():
    assert said("xml", *conversation("uasu")[0]) == (
        "<|shut|><|open|>assistant\nw1rd<|shut|><|open|>user\nw2rd<|shut|>"
        "<|open|>user\nw3rd<|shut|><|open|>assistant\n"
    )
    assert "assistant\nw2rd[TOOL_CALLS][{" in said("alternating", *conversation("ubt")[0])
    assert "<|say|>w2rd<|said|><|act|>[{" in said("framed-text", *conversation("ubt")[0])
    assert "commentary<|message|>w2rd<|end|><|start|>assistant to=functions.weather" in said(
        "channels", *conversation("ubt")[0]
    )


def test_calls_that_are_split_up_keep_their_own_results():
    messages, _ = conversation("upttt")
    messages[2:] = messages[:1:-1]
    found = re.findall(r"w(\d)rd", said("one-unmarked-call", *messages))
    assert found == ["3", "6", "2", "5", "1", "4"]


@pytest.mark.parametrize(
    ("source", "tag"), [("", "result"), ("{# <tool_response> #}", "tool_response")]
)
def test_a_result_stands_in_the_tags_that_the_model_knows(tiny_model, source, tag):
    source += "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    tokenizer = Tokenizer(tiny_model, ChatOptions({"default": source}))
    tokens = tokenizer.encode_chat(Conversation([make_message("tool", "Rain")]))
    assert decode(tokenizer.vocabulary, tokens) == f"<{tag}>\nRain\n</{tag}>"


def test_so_does_one_that_the_template_would_pass_off_as_the_users_words(tiny_model):
    source = "{# <tool_response> #}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = Tokenizer(tiny_model, ChatOptions({"default": source}))
    tokens = tokenizer.encode_chat(Conversation([make_message("tool", "Rain")]))
    assert decode(tokenizer.vocabulary, tokens) == "<tool_response>\nRain\n</tool_response>"


def test_past_thinking_goes_by_the_templates_own_name_for_it():
    messages, _ = conversation("uau")
    messages[1]["reasoning_content"] = "Hm."
    assert "<|mull|>Hm.<|mulled|>w1rd" in said("typed-pairs", *messages)


def test_a_template_that_cannot_be_made_to_carry_a_text_says_so(tiny_model):
    source = "{{ messages[-1].content if messages[-1].content | length < 12 }}"
    tokenizer = Tokenizer(tiny_model, ChatOptions({"default": source}))
    with pytest.raises(RequestError, match="drops some of these messages"):
        tokenizer.encode_chat(Conversation([make_message("user", "a")] * 3))


def test_an_effort_that_a_template_refuses_becomes_the_nearest_that_it_takes(tiny_model):
    source = (
        "{% if reasoning_effort | default('low') not in ['low', 'high'] %}"
        "{{ raise_exception('No.') }}{% endif %}{{ messages[0].content }}{{ reasoning_effort }}"
    )
    tokenizer = Tokenizer(tiny_model, ChatOptions({"default": source}))

    def sent(effort):
        chat = Conversation(
            [make_message("user", "a")], template_kwargs={"reasoning_effort": effort}
        )
        return decode(tokenizer.vocabulary, tokenizer.encode_chat(chat))[1:]

    assert [sent(one) for one in ("none", "low", "medium", "xhigh")] == ["low"] * 2 + ["high"] * 2
    with pytest.raises(RequestError, match="refused these messages: No"):
        sent("heroic")


def test_calls_that_cannot_be_read_are_refused_and_not_taken_for_another_form(tiny_model):
    source = (
        sources()["bare-name"].replace("</k><v>", "</k><{{ k }}>").replace("</v>", "</{{ k }}>")
    )
    chat = Conversation([make_message("user", "a")], [Tool(CLOCK)])
    with pytest.raises(RequestError, match="--tool-call-parser"):
        Tokenizer(tiny_model, ChatOptions({"default": source})).encode_chat(chat)
    assert Tokenizer(tiny_model, ChatOptions({"default": source}, {}, "hermes")).encode_chat(chat)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_is_read_from_jinja_or_json(tmp_path, encoding):
    def read(name, content):
        (tmp_path / name).write_text(content, encoding)
        return parse(DEFINITIONS["chat_template"].type, str(tmp_path / name))

    source = "{{ messages[0].content }}\né"
    named = [{"name": "default", "template": source}, {"name": "tool_use", "template": "a"}]
    assert read("a.jinja", source) == {"default": source}
    assert read("a.json", json.dumps({"chat_template": source}, indent=2)) == {"default": source}
    assert read("a", json.dumps({"chat_template": named})) == {"default": source, "tool_use": "a"}
    with pytest.raises(ValueError, match="has no chat_template"):
        read("b.json", "{}")
    with pytest.raises(RequestError, match=r"c\.json is not valid JSON"):
        read("c.json", '{"chat_template": "a')


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("{% if not ns.found %}{% set ns.found = n == 2 %}{{ n }}{% endif %}", ("012", 4)),
        ("{% if ns.found %}{% else %}{% set ns.found = n == 2 %}{{ n }}{% endif %}", ("012", 4)),
        ("{% if not ns.found %}{% set ns.found = 1 %}{% else %}.{% endif %}", ("." * 8, 9)),
        ("{% if n.real %}{{ n }}{% endif %}", ("12345678", 9)),
    ],
)
def test_a_loop_ends_once_it_can_only_idle(search, expected):
    source = "{% set ns = namespace(found=false) %}{% for n in items %}" + search + "{% endfor %}"
    text = ChatTemplate(source, {}).render({"items": (items := iter(range(9)))})
    assert (text, 9 - len(list(items))) == expected
