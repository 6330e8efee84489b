"""`/markdown`: what the chat page is given to show for a reply."""

import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.serve.page.markup import render
from hybrid.serve.page.markup_schema import MAX_CHARACTERS
from tests.support.servers import until


def outline(node):
    """Writes elements as HTML without attributes or captions, and maths as its LaTeX."""
    if isinstance(node, str):
        return node
    if node.tag == "math":
        return f"«{node.attributes['alttext']}»"
    inner = "".join(map(outline, node.children))
    return {"figcaption": "", "figure": inner, "div": inner}.get(
        node.tag, f"<{node.tag}>{inner}</{node.tag}>"
    )


def shown(text):
    return "".join(map(outline, render(text).blocks))


def table(header, *cells):
    head, body = ("".join(f"<{tag}>{c}</{tag}>" for c in row) for tag, row in (("th", header), ("td", cells)))
    return f"<table><thead><tr>{head}</tr></thead><tbody><tr>{body}</tr></tbody></table>"


@pytest.mark.parametrize(
    "text",
    [
        "2**3 and 3**2, (a+b)*(c+d)*(e+f), a[i]*b[j]*c, 2*π*r, x**2 + y**2",
        "snake_case_name, __init__, 2*3*4, a * b, src/**/*.py and lib/*.js, /* a */ b /* c */",
        r"C:\Users\me\.ssh and D:\My Files\_old\$Bin\*.txt and C:\a\#1\(x86)",
        r"\\server\share\_a and ..\_b\.c and %APPDATA%\_d and \d+\.\d+",
        "COUNT(*) and COUNT(*), a[*] or b[*], f(*, a) or g(*, b), '*' or '*', \"**\" or \"**\"",
        "^a.*b.*$ and (.*) or (.*)",
        "/** a */ b /** c **/",
        "__FILE__ and __LINE__",
        "цена*число*два",
        "5$ or 6$, 5 $ or 6 $",
        "$5 or $6, $5-$6, $HOME/$USER, ${a}${b}, cost ($) and tax ($)",
        "<b>a</b> &amp; &#27; main.py",
        "[1]: notes",
        "def f():\n    return 1 \\\n\tx\n=",
        r"$\frac{a$ and $a}b{$ and $\def\a{\a\a}\a$ and $x^1^2$",
        "$$\n- 3x\n+ 2",
        "[a](javascript:1) [b](/metrics) [c](data:text/html,x)",
    ],
)
def test_what_is_not_markdown_stays_as_written(text):
    assert shown(text) == f"<p>{text}</p>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**a *b*** and ~~c~~", "<p><strong>a <em>b</em></strong> and <s>c</s></p>"),
        ("**2**3** 用**Python**写", "<p><strong>2**3</strong> 用<strong>Python</strong>写</p>"),
        ("**注意\uff1a**这是**“甲”**的", "<p><strong>注意\uff1a</strong>这是<strong>“甲”</strong>的</p>"),
        ("**甲(a)**は**`b`**と", "<p><strong>甲(a)</strong>は<strong><code>b</code></strong>と</p>"),
        (
            "(*a.*) (**b**), **c/** __Do__",
            "<p>(<em>a.</em>) (<strong>b</strong>), <strong>c/</strong> <strong>Do</strong></p>",
        ),
        (r"**C:\me\**", r"<p><strong>C:\me\</strong></p>"),
        (r"`**a**` `` `b` `` \*c\* `$x$`", "<p><code>**a**</code> <code>`b`</code> *c* <code>$x$</code></p>"),
        ("# Title\ntext\n---", "<h2>Title</h2><p>text</p><hr></hr>"),
        ("> a\n> > b", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"),
        ("1. a\n\t- b\n\n2. c", "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>"),
        ("- ```\n  x\n\n    y\n  ```", "<ul><li><pre><code>x\n\n  y</code></pre></li></ul>"),
        ("a\n\n    b\n      c", "<p>a</p><pre><code>b\n  c</code></pre>"),
        ("````\n```\n# x\n```\n````", "<pre><code>```\n# x\n```</code></pre>"),
        ("```py\n\nif\tx\n```", "<pre><code>\n<span>if</span>\tx</code></pre>"),
        (
            r"$\hat{y}_{i} - \bar{y}_{i}$, \(a*b\), $ x^2 $",
            r"<p>«\hat{y}_{i} - \bar{y}_{i}», «a*b», «x^2»</p>",
        ),
        ("So:\n$$\nx\n- 3x\n+ 2\n$$\n- a", "<p>So:</p><p>«x\n- 3x\n+ 2»</p><ul><li><p>a</p></li></ul>"),
        ("- So \\[\n  + 2\n  \\]", "<ul><li><p>So «+ 2»</p></li></ul>"),
        ("|$|y|$|b|\n|-|-|\n|$|x|$|`a|b`|", table(["«|y|»", "b"], "«|x|»", "<code>a|b</code>")),
        ("|a|b|\n|-|-|\n|1 \\| 2|$\\|x\\|$|", table("ab", "1 | 2", r"«\|x\|»")),
        ("|a|b|\n|-|-|\n|$5|$6|7|", table("ab", "$5", "$6|7")),
        ("(https://a.example/x_(y)_%20z).", "<p>(<a>https://a.example/x_(y)_%20z</a>).</p>"),
    ],
)
def test_markdown_is_drawn(text, expected):
    assert shown(text) == expected


def xml(node):
    element = ElementTree.Element(node.tag, node.attributes)
    element.text = "".join(child for child in node.children if isinstance(child, str))
    element.extend(xml(child) for child in node.children if not isinstance(child, str))
    return element


def test_maths_is_typeset_whole_and_carries_no_link_or_style():
    text = r"$$\begin{aligned} a_i &< 5% \\ \href{http://a}{b} &= \style{color:red}{c} \end{aligned}$$"
    math = xml(render(text).blocks[0]).find("math")
    assert "".join(math.itertext()) == "ai<5%b=c" and len(math.findall(".//mtr")) == 2
    assert math.find(".//msub") is not None
    assert not {"href", "style"} & {name for element in math.iter() for name in element.attrib}


def test_text_in_maths_shows_no_backslash_of_an_escape():
    math = xml(render(r"$$\text{5%,6\%,\$7,a\_b\&\#}$$").blocks[0]).find("math")
    assert "".join(math.itertext()) == "5%,6%,$7,a_b&#"


def test_items_keep_their_numbers():
    assert [item.get("value") for item in xml(render("3. a\n7. b").blocks[0])] == ["3", "7"]


PIECES = ["\n", "\n\n", "- ", "1", ". ", "> ", "    ", "```", "$$", "|", "|-|-|", "#", "*", "word ", "🦙"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_a_text_rendered_in_settled_pieces_equals_the_whole_and_loses_no_word(pieces):
    blocks, rest = [], ""
    for piece in pieces:
        reply = render(rest := rest + piece)
        blocks += reply.blocks[: reply.settled_blocks]
        rest = rest.encode("utf-16-le")[2 * reply.settled_length :].decode("utf-16-le")
    whole = render("".join(pieces))
    assert blocks + render(rest).blocks == whole.blocks
    assert len(re.findall("word", whole.model_dump_json())) >= pieces.count("word ")


@pytest.mark.parametrize("unit", ["> ", "- ", "**a ", "[", "`", "$a ", "\\(", "1. ", "[a]("])
def test_a_flood_of_marks_loses_no_text(unit):
    assert "end" in shown(unit * 300 + "\nend" + " a**" * 300)


def test_the_route_renders_without_a_log_line_and_refuses_too_long_a_text(client, caplog):
    caplog.set_level("INFO", "hybrid.serve")
    (block,) = client.post("/markdown", json={"text": "a"}).json()["blocks"]
    assert (block["tag"], block["children"]) == ("p", ["a"])
    refused = client.post("/markdown", json={"text": "a" * (MAX_CHARACTERS + 1)})
    assert refused.status_code == 400 and str(MAX_CHARACTERS) in refused.json()["error"]["message"]

    def logged():
        fields = (getattr(record, "fields", {}) for record in caplog.records)
        return [each["status"] for each in fields if each.get("path") == "/markdown"]

    assert until(logged) == [400]
