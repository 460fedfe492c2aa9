// The entry point: turns what the user does into changes to the open chat, which the address names as #CHAT/MESSAGE.

import { lastReply, skippedOn } from "./context.js";
import { add, branchOf, hooks, remove, save } from "./conversations.js";
import { byId, formatCount, onButtons, plural } from "./dom.js";
import { copy, exportChat } from "./export.js";
import { hasImages, isReadingImages, takeImages } from "./images.js";
import { notify } from "./notices.js";
import { served, watchServer } from "./panel.js";
import { answer, running, stop } from "./replies.js";
import { checkSettings } from "./settings.js";
import { drawSidebar, forgetDeleted } from "./sidebar.js";
import { tabText } from "./storage.js";
import { drawTranscript, follow, formatSpeed, indexOf, stay } from "./transcript.js";

const DRAW_MS = 40;

const [composer, input, log] = ["composer", "input", "messages"].map(byId);
const draft = tabText("draft");
let branch;
let editing = null;
let timer = null;
let pauseMs = DRAW_MS;

function draw() {
  const started = performance.now();
  clearTimeout(timer);
  timer = null;
  branch = branchOf(...location.hash.slice(1).split("/"));
  const { chat, path } = branch;
  const address = path.length ? `#${chat}/${path.at(-1).id}` : "";
  if (address !== location.hash) history.replaceState(null, "", address || location.pathname);
  if (!path.some(({ id }) => id === editing?.id)) editing = null;

  const run = running.get(chat);
  keepingFocus(() => {
    drawSidebar(chat);
    drawControls(path, run);
    drawTranscript(branch, { runningId: run?.reply.id, editingId: editing?.id });
  });
  // A long reply is drawn less often, so that typing and scrolling stay quick.
  pauseMs = Math.max(DRAW_MS, 4 * (performance.now() - started));
}

function drawControls(path, run) {
  byId("stop").hidden = !run;
  byId("send").ariaDisabled = String(Boolean(run));
  byId("attach").hidden = !served.takesImages;
  byId("export").hidden = !path.length;

  const measured = path.findLast(({ promptTokens }) => promptTokens);
  const used = measured ? measured.promptTokens + (measured.tokens ?? 0) : 0;
  byId("usage").hidden = !served.context;
  byId("used").textContent = `Context: ${formatCount(used)} of ${formatCount(served.context ?? 0)}`;
  byId("meter").value = used / (served.context ?? Infinity);
  const speed = lastReply(path)?.tokensPerSecond;
  byId("rate").textContent = speed ? formatSpeed(speed) : "";

  const skipped = skippedOn(path);
  notify("skipped", skipped && `To fit the context, the model is not sent the first ${plural(skipped, "message")}.`, {
    isProblem: false,
    label: !run && "Include them",
    action: () => save({ ...lastReply(path), skipped: 0 }),
  });
}

/** The focus stays where the user put it. Only if that control goes away does it move to the message box. */
function keepingFocus(change) {
  const focused = document.activeElement;
  change();
  if (!focused.checkVisibility()) focusInput();
}

function focusInput() {
  // On a phone, that would raise the keyboard over the reply.
  if (!matchMedia("(pointer: coarse)").matches) input.focus();
}

function open({ chat, id }) {
  editing = null;
  history.replaceState(null, "", `#${chat}/${id}`);
  draw();
}

const canAsk = () => !running.has(branch.chat) && checkSettings();

/** Answers the question that ends `path`, which skips what the reply at that place skipped before. */
function ask(path, { dropsOldest } = {}) {
  forgetDeleted();
  open(answer(path, { skipped: skippedOn(branch.path.slice(0, path.length + 1)), dropsOldest }));
  follow();
}

function askAgain(pressed, options) {
  if (!canAsk()) return;
  const index = indexOf(pressed);
  const { content, reasoning, status } = branch.path[index];
  const isEmpty = !content && !reasoning && status !== "writing" && index === branch.path.length - 1;
  if (isEmpty) remove([branch.path[index]]);
  ask(branch.path.slice(0, index), options);
}

// The indentation of a first line is part of pasted code.
const tidied = (text) => text.replace(/^\s*\n/, "").trimEnd();

function send() {
  const content = tidied(input.value);
  if (!(content || hasImages()) || isReadingImages() || !canAsk()) return;
  draft.set((input.value = ""));
  ask([...branch.path, add({ role: "user", content, images: takeImages() }, branch.path.at(-1))]);
  focusInput();
}

function startEditing(index) {
  editing = branch.path[index];
  stay();
  draw();
  const box = log.querySelector("textarea");
  box.focus();
  box.setSelectionRange(box.value.length, box.value.length);
  box.form.scrollIntoView({ block: "nearest" });
}

function cancelEditing() {
  const index = indexOf(log.querySelector("textarea"));
  editing = null;
  draw();
  log.children[index]?.querySelector("[name=edit]").focus();
}

function saveEdit(box) {
  const content = tidied(box.value);
  if (!content || !canAsk()) return;
  const { role, chat, images, model, skipped, system } = editing;
  const before = branch.path.slice(0, indexOf(box));
  if (role === "user") ask([...before, add({ role, content, images }, before.at(-1), chat)]);
  else open(add({ role, content, model, skipped, system, status: "edited" }, before.at(-1), chat));
}

function stepVersion(pressed, step) {
  const index = indexOf(pressed);
  const versions = branch.versions[index];
  stay();
  open(versions[versions.indexOf(branch.path[index]) + step]);
  pressed.scrollIntoView({ block: "nearest" });
}

function closeDrawers() {
  document.querySelector(":popover-open")?.hidePopover();
}

onButtons(log, {
  copy: (pressed) => copy(branch.path[indexOf(pressed)].content),
  copyCode: (pressed) => copy(pressed.closest(".code").querySelector("code").textContent),
  edit: (pressed) => startEditing(indexOf(pressed)),
  cancel: cancelEditing,
  regenerate: askAgain,
  drop: (pressed) => askAgain(pressed, { dropsOldest: true }),
  answer: () => canAsk() && ask(branch.path),
  previous: (pressed) => stepVersion(pressed, -1),
  next: (pressed) => stepVersion(pressed, 1),
});
onButtons(document.body, {
  stop: () => stop(branch.chat),
  export: () => exportChat(branch),
  skip: () => input.focus(),
  latest: () => keepingFocus(follow),
  newChat() {
    if (location.hash) history.pushState(null, "", location.pathname);
    closeDrawers();
    draw();
    input.focus();
  },
});
byId("chats").addEventListener("click", ({ target }) => {
  if (!target.closest("a")) return;
  closeDrawers();
  // Following the link comes after this, and takes the focus away.
  setTimeout(focusInput);
});

document.querySelector("main").addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target === composer) send();
  else saveEdit(event.target.querySelector("textarea"));
});
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  // Safari ends a composition before the Enter that confirms it, and marks that key only by its code.
  if (event.isComposing || event.keyCode === 229 || document.querySelector(":popover-open, dialog[open]")) return;
  const question = branch.path.findLastIndex(({ role }) => role === "user");
  const canEdit = question >= 0 && !editing && !running.has(branch.chat);
  if (key === "Escape" && target.closest(".editing")) cancelEditing();
  else if (key === "Escape" && running.has(branch.chat)) stop(branch.chat);
  else if (key === "Enter" && !event.shiftKey && target.matches("main textarea")) target.form.requestSubmit();
  else if (key === "ArrowUp" && target === input && !input.value && canEdit) startEditing(question);
  else return;
  event.preventDefault();
});
input.addEventListener("input", () => draft.set(input.value));

// A drawer covers the chat, so it closes when the focus moves behind it, or when the window has room for it.
document.addEventListener("focusin", ({ target }) => target.closest(":popover-open, [popovertarget]") || closeDrawers());
for (const width of ["820px", "1180px"]) matchMedia(`(width > ${width})`).addEventListener("change", closeDrawers);
addEventListener("hashchange", draw);

hooks.onChange = () => (timer ??= setTimeout(draw, pauseMs));
hooks.isInUse = (chat) => running.has(chat) || editing?.chat === chat;
input.value ||= draft.get();
draw();
watchServer(hooks.onChange);
