// The components that the report and `whip ui` both use to show a run.

const SOURCES = {
  recorded: "answer replayed from the recording",
  shared: "answer shared with another regeneration",
  stand_in: "answered by its stand-in",
};

const renderSection = (title, ...content) => createNode("section", createNode("h3", title), content);

function renderFields(title, value) {
  const rows = [...getLeaves(value)].map(([path, leaf]) => createNode("div", createNode("dt", path), createNode("dd", formatValue(leaf))));
  return rows.length > 0 && renderSection(title, createNode("dl.fields", rows));
}

function renderStep(step, isChanged) {
  const remarks = [
    step.world === "held" && createNode("span.badge.held", "held: not executed"),
    step.world === "executed" && createNode("span.badge", "outward"),
    step.kind === "effect" && step.status !== "completed" && createNode("span.badge.warning", step.status),
    SOURCES[step.source] && createNode("span.muted", SOURCES[step.source]),
  ].filter(Boolean);
  const node = createNode(
    `li.step.${step.kind}.${isChanged ? "changed" : ""}`,
    createNode("span.kind", step.kind),
    createNode(
      "div",
      createNode("code", step.text),
      step.value && createNode("span.value", step.kind === "effect" ? ` → ${step.value}` : ` ${step.value}`),
      remarks.length > 0 && createNode("p.remarks", remarks),
    ),
  );
  node.style.setProperty("--depth", step.depth ?? 0);
  if (isChanged) node.title = "The other side has no such step";
  return node;
}

/** Render a message of `whip.history.conversation` with `content`. An image is shown only if its data is embedded. */
function renderMessage(message, content = message.content) {
  const renderCall = ({ name, args }) => createNode("p.call", createNode("code", createNode("b", name), ` ${formatValue(args)}`));
  const renderMedia = ({ type, media_type, url }) =>
    url.startsWith("data:image/")
      ? Object.assign(createNode("img"), { src: url, alt: "An image in the message" })
      : createNode("p.muted", `${type}: ${url.startsWith("data:") ? media_type : url}`);
  const source = message.role === "assistant" ? [message.agent, message.model] : [!message.tool_calls.length && message.name];
  const node = createNode(
    `li.message.${message.role}`,
    createNode(
      "p.remarks",
      createNode("b", message.role),
      createNode("span", source.filter(Boolean).join(" · ")),
      message.held && createNode("span.badge.held", "held: not executed"),
      message.error && renderBadge("error"),
    ),
    message.role === "tool" && message.tool_calls.map(renderCall),
    message.content && createNode("p.content", content),
    message.media.map(renderMedia),
    message.role !== "tool" && message.tool_calls.map(renderCall),
  );
  node.style.setProperty("--depth", message.depth);
  return node;
}
