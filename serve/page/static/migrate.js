// Moves chats of version 1 from local storage to the database. Each is erased only once it is stored there.

import * as local from "./local.js";
import { change } from "./state.js";
import { graft, newChat } from "./tree.js";

const isChat = (chat) =>
  typeof chat?.id === "string" && Array.isArray(chat.messages) && chat.messages.every((m) => typeof m?.content === "string");

// Gives how many could not be read.
export async function migrate() {
  let unreadable = 0;
  for (const name of local.names("hybrid.chat.")) {
    const old = local.read(name);
    if (!isChat(old)) unreadable += localStorage.getItem(name) === null ? 0 : 1; // another tab may have moved it
    else if (await change(old.id, (chat) => graft(chat, old.messages), newChat(old))) local.erase(name);
  }
  return unreadable;
}
