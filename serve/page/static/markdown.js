// Shows a growing text as Markdown. The server parses it, and is sent only the blocks that can still change.
// Text that it has not parsed yet is shown as it is, so nothing waits for the server or is lost without it.

import * as api from "./api.js";
import { copy } from "./clipboard.js";
import { actions, button, el, fill, patch } from "./dom.js";

const MAX_CHARACTERS = 200_000; // the server's limit
const PAUSE_MS = 60;
const REST = 4; // parsing competes with the model, so it rests this many times as long as it took
const RETRY_MS = 2000;
const MATHML = "http://www.w3.org/1998/Math/MathML";
const OPEN_ENDED = "ul, ol, li, blockquote, p, figure, pre, pre > code, h2, h3, h4, h5, h6";

function build(element, inMaths = false) {
  if (typeof element === "string") return new Text(element);
  const { tag, attributes: { style, ...attributes }, children } = element;
  const maths = inMaths || tag === "math";
  const node = maths ? document.createElementNS(MATHML, tag) : document.createElement(tag);
  fill(node, attributes, children.map((child) => build(child, maths)));
  if (style) node.style.cssText = style; // of maths. The page's policy forbids the attribute.
  if (tag === "figcaption") node.append(button("copyCode", "Copy code"));
  if (tag === "pre") node.tabIndex = 0;
  return node;
}

actions.copyCode = (pressed) => copy(pressed, pressed.closest("figure").querySelector("code").textContent);

export class Markdown {
  #text = "";
  #settled = { length: 0, blocks: 0 };
  #parsed = 0; // how much of the text the blocks show
  #pending = el("span", { class: "pending" }); // the rest, which goes on in the last block
  #beyond = el("p", { class: "pending" }); // or, from a fence onwards, below it
  #busy = false;
  #failed = -Infinity; // when a request last did

  constructor(node) {
    this.node = node;
  }

  // `text` begins with the text that was shown before, if it is longer than that. Text that is not
  // `visible` is not parsed yet.
  show(text, visible = true) {
    if (text.length > this.#text.length) {
      this.#text = text;
      this.#drawPending();
    }
    if (visible && !this.#busy && performance.now() - this.#failed > RETRY_MS) this.#catchUp();
  }

  #drawPending() {
    if (this.#parsed === this.#text.length) return;
    if (!this.#pending.parentNode) {
      let parent = this.node;
      while (parent.lastChild?.matches?.(OPEN_ENDED)) parent = parent.lastChild;
      parent.append(this.#pending);
    }
    const from = this.#text.slice(0, this.#parsed).trimEnd().length; // the parser drops white space at the end
    const rest = this.#text.slice(from);
    const fence = rest.search(/\n[ \t]*(```|~~~)|$/);
    patch(this.#pending, [new Text(rest.slice(0, fence))]);
    patch(this.#beyond, [new Text(rest.slice(fence + 1))]);
    if (fence < rest.length && !this.#beyond.parentNode) this.node.append(this.#beyond);
  }

  async #catchUp() {
    this.#busy = true;
    try {
      for (let end; (end = Math.min(this.#text.length, this.#settled.length + MAX_CHARACTERS)) > this.#parsed; ) {
        const [began, settled] = [performance.now(), this.#settled];
        const reply = await api.post("markdown", { text: this.#text.slice(settled.length, end).toWellFormed() });
        for (const node of [this.#pending, this.#beyond]) node.remove();
        patch(this.node, reply.blocks.map((block) => build(block)), settled.blocks);
        this.#settled = { length: settled.length + reply.settled_length, blocks: settled.blocks + reply.settled_blocks };
        this.#parsed = end;
        this.#drawPending();
        await new Promise((resolve) => setTimeout(resolve, Math.max(PAUSE_MS, Math.min(RETRY_MS, REST * (performance.now() - began)))));
      }
    } catch {
      this.#failed = performance.now(); // the status strip and the key's dialog say why
    }
    this.#busy = false;
  }
}
