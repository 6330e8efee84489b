"""`/markdown`: what the chat page is given to show for a reply."""

import random
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.serve.page.markup import render
from hybrid.serve.page.markup_schema import MAX_CHARACTERS
from hybrid.text.meter import Abandoned, meter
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
        "$20 (R$ 100), $5 = R$ 25, $5/US$ and $10/month, billed in US$.",
        "Luigi ($$) and Mario ($$), $$ or $$$, $$-$$$, echo $$ and $$",
        "Price: $$\nOther: $$",
        r"src\*.py, dir\_build\$x, \* or \_ or \# or \$HOME, a\|b, \[1\], s/\(a\)/\1/",
        "$_.Name and $_.Id, $a.$b, $1$2, =$A$1+B$2, $name$, Outer$Inner$1, ^a$|^b$",
        "char *p, *q; int* r",
        "char **argv and int** p",
        "*args and test*, _private and name_, **kwargs and src/**, **/build/**, *.log*, a*b*c",
        "长*宽*高",
        "*/5 * * * * run",
        "* * * * * run",
        ">>> 1 + 1",
        ">= 5",
        "42.",
        r"$\ce{H2O}$, $\href{http://a}{b}$, $\frac{total cost}{n}$, $\boxed{a \\ b}$, $\text{a_b}$",
        r"$$a \tag{1} \tag{2}$$",
        "$$" + "{" * 1900 + "x" + "}" * 1900 + "$$",
        "$$" + r"\hat" * 900 + " x$$",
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
        ("**API**s, **Note:**This", "<p><strong>API</strong>s, <strong>Note:</strong>This</p>"),
        (
            "**x = 2**, $1, 2, 3$, $2 x + 3 y = 5$",
            "<p><strong>x = 2</strong>, «1, 2, 3», «2 x + 3 y = 5»</p>",
        ),
        ("**Use x**y here**", "<p><strong>Use x**y here</strong></p>"),
        ("**use *args** or **.env**", "<p><strong>use *args</strong> or <strong>.env</strong></p>"),
        ("***a*** ***B:** c*", "<p><strong><em>a</em></strong> <em><strong>B:</strong> c</em></p>"),
        (
            '*in vitro*, "*No*." _So on_; *(See x=1.)* *Jaws*\'s',
            '<p><em>in vitro</em>, "<em>No</em>." <em>So on</em>; <em>(See x=1.)</em> <em>Jaws</em>\'s</p>',
        ),
        ("**[a *b*](http://c)**", "<p><strong><a>a <em>b</em></a></strong></p>"),
        (r"**\$5** or **$6**", "<p><strong>$5</strong> or <strong>$6</strong></p>"),
        (r"H$_2$O, 3$\times$4, $10^3$kg, $n$th", r"<p>H«_2»O, 3«\times»4, «10^3»kg, «n»th</p>"),
        (
            "$5$, $2x + 1 = 7$, $ABCD$, $[0, 1)$, $E = mgh$",
            "<p>«5», «2x + 1 = 7», «ABCD», «[0, 1)», «E = mgh»</p>",
        ),
        ("- A: $$\n- B: $$", "<ul><li><p>A: $$</p></li><li><p>B: $$</p></li></ul>"),
        (
            "1. Run:\n   ```\nif a:\n    b\n- c\n   ```\n2. Next",
            "<ol><li><p>Run:</p><pre><code>if a:\n    b\n- c</code></pre></li><li><p>Next</p></li></ol>",
        ),
        ("- ```\n  a\n```\n- b", "<ul><li><pre><code>a</code></pre></li><li><p>b</p></li></ul>"),
        ("- ```\n  a\n- b", "<ul><li><pre><code>a</code></pre></li><li><p>b</p></li></ul>"),
        ("> ```\n> a\nb", "<blockquote><pre><code>a</code></pre></blockquote><p>b</p>"),
        ("|a|b|\n|-|-|\n|1|", table("ab", "1")),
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


@pytest.mark.parametrize(
    ("latex", "rows"),
    [
        (r"x + y = 5 \\ x = 1", ["x+y=5", "x=1"]),
        (r"a &= 1 \\[2pt] b &< 5% \newline c", ["a=1", "b<5%", "c"]),
        (r"F = ma \tag{2}", ["F=ma(2)"]),
        (r"\begin{equation} a \\ b \end{equation}", ["a", "b"]),
        (r"\begin{align} a &\not= b \end{align}", ["a≠b"]),
        (r"\begin{split} \mbox{5%,\$7,a\_b\&\#} \end{split}", ["5%,$7,a_b&#"]),
        (r"\sum_{\substack{i \\ j}}", ["∑ij", "i", "j"]),
    ],
)
def test_maths_keeps_its_rows_and_characters(latex, rows):
    math = xml(render(f"$${latex}$$").blocks[0]).find("math")
    assert ["".join(row.itertext()) for row in math.iter("mtr")] == rows


CODE = r"""$5 $1,200.50 $10/month US$ R$ 5$ ($$) $$ $$$ ($) $20k $HOME $PATH:$HOME ${a} $(pwd) $_.Name $_ $1
$? $a $A$1 $env:TEMP ^a.*$ C:\Users\me C:\dir\ src\*.py dir\_build \\host\c$ .\a_b\$x \d+\.\d+ \n \* ..\
*.py *.* src/**/*.ts **/*.js **/build/** lib/* lib/** test_* *_test.go a* *.log* foo.* *args **kwargs *ptr
f(*a) f(**opts) int* char** *p, *q; **argv 2**3 x**2 a*b (a)*(b) * ** __init__ _private snake_case class_
COUNT(*) a[*] /* */ /** x<y <T> &amp; a|b a[i](x) #1 5% 'a' "*" (a ) = + - ~/.ssh ~5"""
PROSE = ["and", "or", "the", "costs", "Use", "in", "for", "then", "it's", "a", "3", "価格"]


def test_prose_of_prices_paths_globs_and_code_shows_every_character():
    chosen, pieces = random.Random(31), CODE.split()
    for _ in range(1500):
        words = (chosen.choice(chosen.choice([pieces, pieces, PROSE])) for _ in range(chosen.randint(2, 9)))
        text = "So" + "".join(chosen.choice([" ", " ", " ", ", ", ". ", "; "]) + word for word in words)
        assert shown(text) == f"<p>{text}</p>"


@pytest.fixture
def spent():
    """Meters the rendering: the sizes reported so far. The meter gives up once the list holds a None."""

    def record(size):
        if sizes[:1] == [None] and len(sizes) > 50:
            raise Abandoned
        sizes.append(size)

    sizes, token = [], meter.set(record)
    yield sizes
    meter.reset(token)


def test_a_table_has_no_more_cells_than_its_text_and_is_charged_for_them(spent):
    text = ("|a" * 120 + "\n" + "|-" * 120 + "\n" + "b\n" * 500 + "\n") * 2
    assert len(re.findall("<t[dh]>", shown(text))) == 2 * (120 + 500)
    assert sum(spent) > 1000 * 2 * (120 + 500)


@pytest.mark.parametrize(
    "text", ["a\n" * 99, "*a* " * 99, "|a" * 99 + "\n" + "|-" * 99, "```c\n" + "1 " * 99]
)
def test_rendering_ends_when_the_server_abandons_it(spent, text):
    spent.append(None)
    with pytest.raises(Abandoned):
        render(text)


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
