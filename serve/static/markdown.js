// The Markdown that models write, as DOM nodes. HTML stays text, and an image becomes a link, so a reply can
// neither run nor fetch anything. Any prefix of a text renders sensibly, as a stream needs.

import { button, el } from "./dom.js";

const MAX_DEPTH = 12; // of lists, quotes and emphasis; anything deeper stays text
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^:?-+:?$/;
const SAFE_LINK = /^(?:https?:\/\/|mailto:)/i;

// Every span is bounded, so that a flood of unmatched markers costs linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-'*+,\-./:-@\\^_`{-~])/, // but for brackets, so that \( LaTeX \) stays readable
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.{1,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,999})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,999})(?: "[^"]{0,99}")?\)/,
    /\b(?<url>https?:\/\/(?:[^\s<>()`*]|\([^\s<>()]{0,99}\)){1,999}(?<![.,:;!?'"\]]))/,
    /\*\*(?=\S)(?<strong>.{1,999}?)(?<=\S)\*\*(?!\*)/,
    /(?<![\w*])\*(?=[^\s*])(?<starred>(?:\*\*|[^*]){1,999}?)(?<=\S)\*(?!\*)/,
    /(?<!\w)_(?=[^\s_])(?<underscored>[^_]{1,999})(?<=\S)_(?!\w)/,
    /~~(?=\S)(?<struck>.{1,999}?)(?<=\S)~~/,
  ].map((part) => part.source).join("|"),
  "gs",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [el("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [node, end] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

// A reader takes the lines and where its block starts, and gives the node and where the next block starts.
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [el("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const below = lines[at + 1] ?? "";
  if (line.includes("|") && below.includes("|") && cells(below).every((c) => DIVIDER.test(c))) return table;
  return null;
}

function endOf(lines, at, continues) {
  while (at < lines.length && continues(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.match(/^ */)[0].length;
const outdent = (line, most) => line.slice(Math.min(most, indentOf(line)));
const cells = (line) =>
  line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((c) => c.trim().replaceAll("\\|", "|"));

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index));
  return [el("p", { dir: "auto" }, inline(lines.slice(at, end).join("\n").trim())), end];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  return [el(`h${Math.min(6, marks.length + 1)}`, { dir: "auto" }, inline(text)), at + 1]; // h1 is the page's
}

function code(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE);
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence[0]}{${fence.length},} *$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const text = lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  const caption = el("figcaption", {}, el("span", {}, language), button("copyCode", "Copy code"));
  return [el("figure", {}, caption, el("pre", { tabindex: 0 }, el("code", {}, text))), end + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  return [el("blockquote", {}, blocks(lines.slice(at, end).map((l) => l.replace(QUOTE, "")), depth + 1)), end];
}

function list(lines, at, depth) {
  const [, indent, start] = lines[at].match(ITEM);
  const node = start ? el("ol", { start }) : el("ul");
  for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !start && !RULE.test(lines[at]); ) {
    const width = item[0].length;
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const body = [lines[at].slice(width), ...lines.slice(at + 1, end).map((line) => outdent(line, width))];
    node.append(el("li", {}, blocks(body, depth + 1)));
    at = end;
  }
  return [node, at];
}

function table(lines, at) {
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const aligns = cells(lines[at + 1]).map((c) => (c.endsWith(":") ? (c[0] === ":" ? "center" : "right") : ""));
  const row = (tag, line) =>
    el("tr", {}, cells(line).map((text, column) => el(tag, { class: aligns[column] ?? "" }, inline(text))));
  const body = el("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)));
  return [el("div", { class: "table" }, el("table", {}, el("thead", {}, row("th", lines[at])), body)), end];
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match.groups, depth + 1) ?? match[0]);
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span({ escaped, code, label, target, url, strong, starred, underscored, struck }, depth) {
  if (escaped) return escaped;
  if (code) return el("code", {}, code.replace(/^ (.+) $/s, "$1"));
  if (url) return link(url, url);
  if (target) return SAFE_LINK.test(target) ? link(target, inline(label || target, depth)) : null;
  if (strong) return el("strong", {}, inline(strong, depth));
  if (struck) return el("del", {}, inline(struck, depth));
  return el("em", {}, inline(starred ?? underscored, depth));
}

const link = (href, label) => el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
