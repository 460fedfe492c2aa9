// The saved chats. A chat is a tree of messages: an edit, a new reply or another tab adds a branch and erases nothing.

import { plural } from "./dom.js";
import { isImage } from "./images.js";
import { notify } from "./notices.js";
import { Shelf } from "./storage.js";

const TITLE_LENGTH = 80;
const ID = /^\w+$/;
// The fields that a message may lack. `skipped` counts the oldest messages that a reply's prompt left out, and
// `system` is the system prompt, on the reply where it changed.
const OPTIONAL = {
  reasoning: "string",
  status: "string",
  error: "string",
  model: "string",
  system: "string",
  skipped: "number",
  promptTokens: "number",
  tokens: "number",
  tokensPerSecond: "number",
  secondsToFirstToken: "number",
};

const messages = new Map();
const damaged = new Set();
/** `onChange` hears of every change. A chat that `isInUse` here is not given up when another tab deletes it. */
export const hooks = { onChange() {}, isInUse: () => false };

const shelf = new Shelf("message", (id, text) => {
  const known = messages.get(id);
  const message = text === null ? null : parse(id, text);
  damaged.delete(id);
  if (message) messages.set(id, message);
  else if (known && (text !== null || hooks.isInUse(known.chat))) save(known);
  else if (text === null) messages.delete(id);
  else damaged.add(id);
  reportDamage();
  hooks.onChange();
});

function parse(id, text) {
  try {
    const message = JSON.parse(text);
    const { chat, role, content, time } = message;
    const isWhole =
      [id, chat].every((name) => typeof name === "string" && ID.test(name)) &&
      ["user", "assistant"].includes(role) &&
      typeof content === "string" &&
      typeof time === "number" &&
      !Number.isNaN(new Date(time).getTime());
    for (const [field, type] of Object.entries(OPTIONAL)) if (typeof message[field] !== type) delete message[field];
    if (!Array.isArray(message.images) || !message.images.every(isImage)) delete message.images;
    return isWhole ? { ...message, id } : null;
  } catch {
    return null;
  }
}

function reportDamage() {
  const text = `${plural(damaged.size, "saved message")} could not be read. Everything else is here.`;
  notify("damage", damaged.size && text, {
    label: "Discard",
    action() {
      shelf.remove(damaged);
      damaged.clear();
      reportDamage();
    },
  });
}

// Plain http has no crypto.randomUUID.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const byTime = (one, other) => one.time - other.time || (one.id < other.id ? -1 : 1);

/** With no parent, the message opens its chat, and with no chat either, a new one. */
export function add(fields, parent, chat = parent?.chat ?? newId()) {
  // A message is later than its parent even if the clock goes back, which keeps the tree free of loops.
  const time = Math.max(Date.now(), (parent?.time ?? 0) + 1);
  return save({ ...fields, id: newId(), chat, parent: parent?.id ?? null, time });
}

/** Messages are replaced and never changed, so that what draws them can tell which are new. */
export function show(message) {
  messages.set(message.id, message);
  hooks.onChange();
  return message;
}

export function save(message) {
  shelf.write(message.id, JSON.stringify(message));
  return show(message);
}

export function remove(unwanted) {
  for (const { id } of unwanted) messages.delete(id);
  shelf.remove(unwanted.map(({ id }) => id));
  hooks.onChange();
}

export function messagesOf(chat) {
  return [...messages.values()].filter((message) => message.chat === chat).sort(byTime);
}

/** The newest branch through a message, or of the whole chat, and for each message on it, its versions. */
export function branchOf(chat, throughId) {
  const parents = new Map();
  const children = new Map([[null, []]]);
  const below = new Set();
  let previous = null;
  let leaf = null;
  for (const message of messagesOf(chat)) {
    // A message whose parent was lost follows the one before it.
    const parent = children.has(message.parent) ? message.parent : previous;
    parents.set(message.id, parent);
    children.get(parent).push(message);
    children.set(message.id, []);
    if (message.id === throughId || below.has(parent)) below.add((leaf = message.id));
    previous = message.id;
  }
  const path = [];
  for (let id = leaf ?? previous; id !== null; id = parents.get(id)) path.push(messages.get(id));
  path.reverse();
  return { chat, path, versions: path.map(({ id }) => children.get(parents.get(id))) };
}

export function titleOf(message) {
  const opening = message.content.trimStart().slice(0, 4 * TITLE_LENGTH);
  return [...opening.replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "Untitled";
}

/** The latest first. With `words`, only the chats that hold them. */
export function listChats(words = "") {
  const chats = new Map();
  const sought = words.trim().toLowerCase();
  for (const message of [...messages.values()].sort(byTime)) {
    const chat = chats.get(message.chat) ?? { id: message.chat, isFound: !sought };
    if (!chat.opening || message.parent === null) chat.opening = message;
    chat.time = message.time;
    chat.isFound ||= message.content.toLowerCase().includes(sought);
    chats.set(chat.id, chat);
  }
  return [...chats.values()]
    .filter(({ isFound }) => isFound)
    .map(({ id, time, opening }) => ({ id, time, title: titleOf(opening) }))
    .sort((one, other) => byTime(other, one));
}
