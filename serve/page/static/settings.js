// The Settings dialog. Saving it changes only the fields that the user changed.

import { $, actions } from "./dom.js";
import { change, changeSettings, current, drawers, propsOf, state, thinkingOf } from "./state.js";

const fields = $("settings-form").elements;
const samplingFields = [...fields].filter((field) => field.type === "number");
const inputs = [fields.system, fields.thinking, fields.theme, ...samplingFields];
let opened; // the values that the dialog opened with

drawers.push(() => (document.documentElement.dataset.theme = state.settings.theme));

actions.settings = () => {
  const values = { ...state.settings.sampling, theme: state.settings.theme, system: current().system, thinking: thinkingOf(current()) };
  for (const field of inputs) field.value = values[field.name] ?? "";
  for (const field of samplingFields) field.placeholder = propsOf(current())?.defaults?.[field.name] ?? field.placeholder;
  opened = new Map(inputs.map((field) => [field, field.value]));
  $("settings").showModal();
};

$("settings-form").onsubmit = (event) => {
  event.preventDefault();
  const changes = { sampling: { ...state.settings.sampling } };
  for (const field of inputs.filter((field) => field.value !== opened.get(field))) {
    if (field.type === "number") changes.sampling[field.name] = field.value ? field.valueAsNumber : undefined;
    else changes[field.name] = field.value;
  }
  changeSettings(changes);
  change(current().id, (chat) => {
    chat.system = changes.system ?? chat.system;
    if ("thinking" in changes) delete chat.thinking;
  });
  $("settings").close();
};
