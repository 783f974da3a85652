"""Finds the fewest steps after which a template carries a conversation whole."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from paddock.text.answers.form import CallForm, Frame
from paddock.text.chats import steps
from paddock.text.chats.renderer import Renderer
from paddock.text.chats.sketch import Words, sample_tool, sketch
from paddock.text.chats.steps import Step, Turns
from paddock.text.conversation import Message, PastCall, make_message

_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
# A letter is a role. `c` is a call, `p` two calls, `b` a call beside text, and `x` one cut short.
_PROBES = (
    *("suauau", "ssu", "sdu", "dsu", "suausu", "uasu", "uu", "sau", "uaau", "s"),
    *("suct", "uptt", "ubtau", "uxt", "uctu", "uact", "uctsct", "ut", "ct"),
)
_KEPT_SHAPES, _LONGEST_KEPT = 256, 200


class Reshaper:
    def __init__(self, renderer: Renderer, form: CallForm | None, result: Frame) -> None:
        """`form` and `result` spell out calls and results where the template cannot write them."""
        self._renderer = renderer
        spell: list[Step] = [partial(steps.spell_out_calls, form)] if form else []
        results_as_user: Step = partial(steps.results_as_user, result)
        own = renderer.call_steps or []
        if steps.names_as_ids not in own and steps.short_ids not in own:
            own = [*own, steps.short_ids]
        system: list[Step] = [
            *(steps.developer_as_system, steps.merge_leading_system),
            *(
                steps.late_system_as_user,
                steps.system_as_user,
                partial(steps.stray_results_as_user, result),
            ),
        ]
        calls = [steps.arguments_as_object, steps.merge_assistants, steps.one_call_a_turn]
        calls += [steps.text_before_calls] * bool(renderer.form)
        turns = [steps.merge_users, steps.open_with_user, steps.answer_before_user]
        spelt = [*system, *spell, results_as_user, steps.merge_assistants, *turns]
        # From the mildest. Within each, the steps are in the order in which they are taken.
        self._ways: list[list[Step]] = [
            [*system, *calls, *turns, steps.fill_empty_turns, *own],
            [*spelt, steps.fill_empty_turns],
            [*spell, results_as_user, steps.all_in_one_turn],
        ]
        if renderer.call_steps is None:
            del self._ways[0]
        # A model that never saw a tool's turn gets its results from the user.
        self._with_spelling = (spell[0], results_as_user) if spell else None
        # SmolLM3 writes a result as if the user had said it, and leaves its tags to the caller.
        as_tool, as_user = (renderer.attempt(_probe(one), []) for one in ("uat", "uau"))
        is_bare = as_tool and as_tool == as_user and result == steps.KNOWN_RESULT
        self._always = [results_as_user] if is_bare else []
        self._whole_shapes = set[object]()
        needed = {
            step
            for probe in _PROBES
            for has_tools in {False, renderer.lists_tools}
            for step in self.steps_for(_probe(probe), has_tools, {"add_generation_prompt": True})
            or ()
        }
        self._ways.insert(0, [step for step in self._ways[0] if step in needed])

    def steps_for(
        self, turns: Turns, has_tools: bool, variables: Mapping[str, Any]
    ) -> list[Step] | None:
        """None if nothing will do."""
        first = _those_that_change(self._always, turns)
        rest = self._fewest_steps(apply(first, turns), has_tools, variables)
        return None if rest is None else first + rest

    def _fewest_steps(
        self, turns: Turns, has_tools: bool, variables: Mapping[str, Any]
    ) -> list[Step] | None:
        shape = _shape(turns, has_tools, variables)
        if shape in self._whole_shapes or not self._renderer.shows_text:
            return []
        words = Words()
        drawn = sketch(turns, words)
        functions = [sample_tool(words.new())] if has_tools else []

        def is_whole(taken: Sequence[Step]) -> bool:
            written = self._renderer.attempt(apply(taken, drawn), functions, variables)
            return bool(written) and not words.missing_from(written)

        if is_whole([]):
            if shape and len(self._whole_shapes) < _KEPT_SHAPES:
                self._whole_shapes.add(shape)
            return []
        for way in self._ways:
            if (taken := _those_that_change(way, drawn)) and is_whole(taken):
                for step in taken[::-1]:
                    fewer = [one for one in taken if one is not step]
                    if fewer and not self._is_kept(step, taken) and is_whole(fewer):
                        taken = fewer
                return taken
        return None

    def _is_kept(self, step: Step, taken: list[Step]) -> bool:
        if self._with_spelling is None or self._renderer.lists_tools:
            return False
        return step is self._with_spelling[1] and self._with_spelling[0] in taken


def apply(taken: Sequence[Step], turns: Turns) -> Turns:
    for step in taken:
        turns = step(turns)
    return turns


def _those_that_change(way: list[Step], turns: Turns) -> list[Step]:
    taken = []
    for step in way:
        if (reshaped := step(turns)) != turns:
            taken.append(step)
        turns = reshaped
    return taken


def _shape(turns: Turns, has_tools: bool, variables: Mapping[str, Any]) -> object:
    """What tells one short, plain chat from another, as a template sees them. Else None."""
    if len(turns) > _LONGEST_KEPT or not all(type(one) is bool for one in variables.values()):
        return None
    if len(variables) > 3 or any(len(name) > 32 for name in variables):
        return None
    if any(one.keys() - {"role", "content", "images"} for one in turns):
        return None
    roles = "".join(one["role"][0] + "." * bool(one["content"].strip()) for one in turns)
    return roles, has_tools, *variables.items()


def _probe(letters: str) -> Turns:
    def turn(at: int, letter: str) -> Message:
        if letter in _ROLES:
            answered = f"call_{at - 1}" if letter == "t" else None
            return make_message(_ROLES[letter], "a", tool_call_id=answered)
        arguments = '{"a": "b' if letter == "x" else '{"a": "b"}'
        calls = [PastCall(f"call_{at + n}", "a", arguments) for n in range(1 + (letter == "p"))]
        return make_message("assistant", "a" * (letter == "b"), reasoning="a", calls=calls)

    return [turn(*one) for one in enumerate(letters)]
