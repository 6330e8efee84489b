import gc
import time
import weakref

import pytest

from hybrid.errors import RequestError
from hybrid.text.prompt import template
from hybrid.text.prompt.template import Template


def render(source, **variables):
    return Template(source).render(variables)


def test_it_is_set_up_as_in_transformers():
    assert render("{{ x | tojson }}", x={"b": "<é>", "a": 1}) == '{"b": "<é>", "a": 1}'
    assert render("{{ x | tojson(ensure_ascii=true) }}", x="é🦙") == r'"\u00e9\ud83e\udd99"'
    assert (
        render("  {% for i in range(9) %}\n{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}") == "01"
    )
    assert render("{% generation %}a{% endgeneration %}{{ strftime_now('%Y') | length }}") == "a4"


def test_rendering_keeps_nothing_alive():
    compiled, value = Template("{% macro f() %}{{ x | length }}{% endmacro %}{{ f() }}"), {1}
    alive = weakref.ref(value)
    gc.disable()
    try:
        assert compiled.render({"x": value}) == "1"
        del value
        assert alive() is None
    finally:
        gc.enable()


def test_one_slow_garbage_collection_refuses_nothing(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "thread_time", lambda: now[0])

    def work():
        now[0] += 2 * template.MAX_SECONDS

    def collect():
        gc.collect()
        work()

    once = "{% set x = pause() %}done"
    assert render(once, pause=collect) == "done"
    for source, pause in [(once, work), (2 * once, collect)]:
        with pytest.raises(RequestError, match="time limit"):
            render(source, pause=pause)


def test_a_refusal_carries_the_templates_reason():
    with pytest.raises(RequestError, match="refused the messages: No thanks"):
        render("{{ raise_exception('No\nthanks') }}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ x.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "failed"),
        ("{{ 1 / 0 }}", "division"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time limit"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(40) }}", "time limit"),
        ("{{ 'a' * 10**10 }}", "size limit"),
        ("{% for a in range(99) %}{{ 'a' * 999 }}{% endfor %}", "size limit"),
        (
            "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "size",
        ),
        ("{{ 9 ** (9 ** 9) }}", "limit of 4096 bits"),
    ],
)
def test_a_template_that_goes_wrong_is_stopped(source, cause, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(template, "MAX_CHARACTERS", 10_000)
    with pytest.raises(RequestError, match=cause):
        render(source, x=[])


@pytest.mark.parametrize(
    "source", ["{% if %}", "{{ x | nothing }}", "{{ " + "(" * 999 + "1" + ")" * 999 + " }}"]
)
def test_bad_source_is_refused_when_compiled(source):
    with pytest.raises(ValueError, match=r"line 1|nested"):
        Template(source)
