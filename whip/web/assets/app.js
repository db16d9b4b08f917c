// The behaviour of the app's pages: components, forms, polling and keyboard shortcuts.

const POLL_INTERVAL_MS = 300, SUMMARY_LENGTH = 200;

const COMPONENTS = {
  inputSummary: (value) => findLongestText(value).slice(0, SUMMARY_LENGTH),
  resultSummary: (value) =>
    [...getLeaves(value)].slice(0, 8).map(([path, leaf]) =>
      createNode("span.field", path && createNode("span.muted", `${path} `), formatValue(leaf).slice(0, SUMMARY_LENGTH))),
  fields: (sections) => sections.map(([title, value]) => renderFields(title, value)),
  run: ({ input, result, entries, steps, cut }) => [
    renderFields("Input", input),
    entries.length > 0 && renderSection("Conversation", createNode("ol", entries.map(renderEntry))),
    renderFields("Result", result),
    entries.length > 0
      ? createNode("details", createNode("summary", "Timeline of all steps"), renderSteps(steps, cut))
      : renderSection("Timeline", renderSteps(steps, cut)),
  ],
};

const renderEntry = (entry) => (typeof entry === "string" ? createNode("li.cut", `mark ${entry}`) : renderMessage(entry));

function renderSteps(steps, cut = 0) {
  const renderList = (items) => createNode("ol.steps", items.map((step) => renderStep(step)));
  return [renderList(steps.slice(0, cut)), cut > 0 && createNode("div.cut", "cut: an experiment resumes here"), renderList(steps.slice(cut))];
}

/** Render `text`, a message written by whip, with backticked names as code. */
const renderProse = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? createNode("code", part) : part));

/** Post `form` as JSON. Go to the location in the response, or show its error and keep what was typed. */
async function submitForm(form, submitter) {
  if (form.ariaBusy) return;
  const body = JSON.stringify(Object.fromEntries(new FormData(form, submitter)));
  form.ariaBusy = "true";
  let reply;
  try {
    const response = await fetch(form.dataset.action, { method: "POST", body });
    reply = response.ok ? await response.json() : { error: await response.text() };
  } catch {
    reply = { error: "`whip ui` did not respond", hint: "start it again, and open the URL that it prints" };
  }
  if (reply.location) return location.replace(reply.location);
  form.ariaBusy = null;
  for (const stale of form.querySelectorAll(".error-message, .saved")) stale.remove();
  const message = createNode("p.error-message", renderProse(reply.error), reply.hint && createNode("small", renderProse(reply.hint)));
  message.role = "alert";
  form.append(message);
  message.scrollIntoView({ block: "nearest" });
}

/** Replace the content of `node` with the HTML at its `data-poll` URL until that is blank, and then reload. */
async function pollProgress(node) {
  const response = await fetch(node.dataset.poll).catch(() => null);
  if (!response?.ok) return node.replaceChildren("whip ui has stopped. The finished cases are kept.");
  const html = await response.text();
  if (!html.trim()) return location.reload();
  node.innerHTML = html;
  setTimeout(pollProgress, POLL_INTERVAL_MS, node);
}

function handleShortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, textarea, select")) return event.key === "Escape" && event.target.blur();
  const items = [...document.querySelectorAll("a.item")], move = { j: 1, k: -1 }[event.key];
  const control = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key.toLowerCase())}"]`);
  if (move && items.length) items[Math.max(0, items.indexOf(event.target) + move)]?.focus();
  else if (control?.matches("input")) control.focus();
  else if (control && !event.repeat) control.click();
  else return;
  event.preventDefault();
}

for (const node of document.querySelectorAll("[data-component]")) {
  node.replaceChildren(...createNode("div", COMPONENTS[node.dataset.component](JSON.parse(node.dataset.value))).childNodes);
}
for (const form of document.querySelectorAll("form[data-action]")) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submitForm(form, event.submitter);
  });
  form.addEventListener("input", () => form.querySelector(".saved")?.replaceChildren());
}
for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => (button.form.elements.expected.value = button.dataset.copy));
}
for (const select of document.querySelectorAll("form.filters:not(#filters) select")) {
  select.addEventListener("change", () => select.form.requestSubmit());
}
document.querySelectorAll("[data-poll]").forEach(pollProgress);
document.addEventListener("keydown", handleShortcut);
