// Follows the server: its health in the strip, and its models in the header.

import * as api from "./api.js";
import { $, el, number, patch } from "./dom.js";
import { keyRefused } from "./key.js";
import { notify } from "./notices.js";
import { streamDrawers } from "./reply.js";
import { change, changeSettings, current, draw, drawers, modelOf, propsOf, runsOf, state } from "./state.js";
import { thread } from "./tree.js";

const POLL_MS = 3000;
let started; // when the server that `state.models` came from started, in seconds
let described; // what /props was last asked about

export async function poll() {
  if (!document.hidden) {
    const health = (state.health = await api.health());
    const start = Date.now() / 1000 - health?.uptime_sec;
    if (health?.status !== "ok") started = undefined;
    else if (!(Math.abs(start - started) < 1)) {
      started = start;
      listModels();
    }
    draw();
  }
  setTimeout(poll, POLL_MS);
}

async function listModels() {
  try {
    const models = (await api.get("v1/models")).data.filter(({ embedding }) => !embedding);
    state.models = models.sort((a, b) => Boolean(b.default) - Boolean(a.default)).map(({ id }) => id);
    notify("key");
    for (const [id, failure] of state.failures) if (failure.status === 401) state.failures.delete(id);
    described = undefined;
    draw();
  } catch (error) {
    if (error.status === 401) keyRefused();
    else started = undefined; // the next poll tries again
  }
}
addEventListener("keychange", listModels);

// Asks again when the model in use changes, since loading settles a model's context length.
async function describe(model) {
  const asked = `${model} ${state.health?.context_length}`;
  if (asked === described) return;
  described = asked;
  notify("model");
  try {
    state.props.set(model, await api.props(model));
    draw();
  } catch (error) {
    if (asked === described && error.status && error.status !== 401) notify("model", error.message);
  }
}

drawers.push(() => {
  const model = modelOf(current());
  if (model) describe(model);
  $("model").textContent = model ?? "hybrid";
  $("picker").hidden = state.models.length < 2;
  $("model").classList.toggle("unseen", !$("picker").hidden);
  patch($("picker"), state.models.map((id) => el("option", { value: id }, id)));
  $("picker").value = model;
});

$("picker").onchange = async ({ target: { value: model } }) => {
  await change(current().id, (chat) => (chat.model = model));
  changeSettings({ model });
};

function drawStrip() {
  const { health } = state;
  if (health !== undefined) {
    const ready = health?.status === "ok";
    const waiting = health?.queue_depth ? `, ${health.queue_depth} waiting` : "";
    $("backend").textContent = ready ? (health.backend ?? "ready") + waiting : (health?.status ?? "offline");
    $("backend").className = !health ? "down" : ready && !health.fallback_reason ? "up" : "warn";
    $("backend").title = health?.fallback_reason ?? "The back end that runs the model";
  }
  const stats = runsOf(current())[0]?.reply.stats ?? thread(current()).findLast((message) => message.stats)?.stats ?? {};
  const length = propsOf(current())?.context_length;
  $("context").textContent = number(stats.context ?? 0) + (length ? ` / ${number(length)}` : "");
  $("cached").textContent = number(stats.cached ?? 0);
  $("speed").textContent = stats.speed ? stats.speed.toFixed(stats.speed < 100 ? 1 : 0) : "–";
}
drawers.push(drawStrip);
streamDrawers.push(drawStrip);
