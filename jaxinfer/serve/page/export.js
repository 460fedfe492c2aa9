// Takes text out of the page: to the clipboard, or to a file.

import { historyOf, systemOn } from "./context.js";
import { branchOf, listChats, messagesOf, titleOf } from "./conversations.js";
import { element } from "./dom.js";
import { toast } from "./notices.js";

const FILE_NAME_LENGTH = 48;

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // On plain http, as from another machine on the network, there is no navigator.clipboard.
    if (!copyBySelecting(text)) return toast("The browser refused to copy. Select the text and copy it yourself.");
  }
  toast("Copied");
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const holder = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The branch on screen, as Markdown. */
export function exportChat({ path }) {
  const title = titleOf(path[0]);
  const sections = path.flatMap(({ role, content, reasoning, model, images = [] }, index) => {
    const newSystem = role === "user" && path[index + 1]?.system;
    if (!content && !reasoning && !images.length) return [];
    return [
      ...(newSystem ? ["## System", newSystem] : []),
      role === "user" ? "## You" : `## ${model ?? "Assistant"}`,
      reasoning && reasoning.trim().replace(/^/gm, "> "),
      ...images.map((url) => `![image](${url})`),
      content,
    ];
  });
  const words = title.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["chat"];
  const name = [...words.join("-")].slice(0, FILE_NAME_LENGTH).join("");
  download(`${name}.md`, "text/markdown", `${[`# ${title}`, ...sections].filter(Boolean).join("\n\n")}\n`);
}

/** Each chat's `messages` are its newest branch, as the API takes them, and its `tree` has every version. */
export function exportAll() {
  const chats = listChats().map(({ id, title, time }) => {
    const { path } = branchOf(id);
    return { title, updated: new Date(time), messages: historyOf(path, systemOn(path)), tree: messagesOf(id) };
  });
  download("jaxinfer-chats.json", "application/json", `${JSON.stringify(chats, null, 2)}\n`);
}
