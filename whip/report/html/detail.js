// The dialog for one case: its input, both results, the judges' reasons, both conversations and both timelines.

const { sides, cases, steps, messages, media } = JSON.parse(getById("data").textContent);
const MEASURES = {
  "std.latency": (ms) => (ms < 1000 ? `${ms.toFixed(0)}ms` : `${(ms / 1000).toFixed(1)}s`),
  "std.tokens": (tokens) => tokens > 0 && `${tokens.toLocaleString("en")} tokens`,
  "std.spend": (dollars) => dollars > 0 && `$${dollars.toPrecision(3)}`,
};

const renderMark = (side) => renderBadge(["blocked", "error"].includes(side.status) ? side.status : side.mark);
const renderPair = (label, old, next) =>
  createNode("div.pair", createNode("div.label", label), createNode("div.old", old), createNode("div.new", next));

function renderDetail(item) {
  const both = [item.old, item.new];
  const labels = [item.critical && "critical pin", item.sealed && "sealed", ...item.tags].filter(Boolean);
  return [
    labels.length > 0 && createNode("p.tags", labels.map((label) => createNode("span.tag", label))),
    item.note && createNode("p.note", item.note),
    item.withheld && createNode("p.note", "This pin is sealed, so its content is left out. `whip report --sealed` shows it."),
    renderFields("Input", item.input),
    renderFields("Expected", item.expected),
    renderSection("Result", createNode("div.pairs", renderPair("", ...sides), renderResults(item), renderPair("run", ...both.map(renderStatus)))),
    renderReadings(item),
    item.conversation && renderSection("Conversation", renderConversation(item.conversation)),
    item.conversation
      ? createNode("details", createNode("summary", "Timeline of all steps"), renderTimelines(item))
      : both.some((side) => side.steps) && renderSection("Timeline", renderTimelines(item)),
  ];
}

/** Render the messages that both sides share once, and then each side's from the first that differs. */
function renderConversation({ omitted, common, sides: rests }) {
  const getMessage = (index) => ({ ...messages[index], media: messages[index].media.map((number) => media[number]) });
  const renderOmitted = (count) => count > 0 && createNode("p.note", `${count} messages are left out: whip diff --full has them.`);
  const shared = [renderOmitted(omitted), createNode("ol", common.map((index) => renderMessage(getMessage(index))))];
  if (!rests.length) return shared;
  const lists = rests.map((rest) => rest.messages.map(getMessage));
  const [old, next] = lists.map((list) => list[0]);
  const firstContents = old?.role === next?.role ? renderWordDiff(old.content, next.content) : [];
  const columns = lists.map((list, n) => {
    const nodes = list.map((message, index) => renderMessage(message, index ? undefined : firstContents[n]));
    nodes[0]?.classList.add("parting");
    const content = nodes.length ? createNode("ol", nodes) : createNode("p.muted", "No further message.");
    return createNode(`div.${n ? "new" : "old"}`, createNode("h4", sides[n]), content, renderOmitted(rests[n].omitted));
  });
  const marker = createNode("div.cut.parting", `the conversations part at message ${omitted + common.length + 1}`);
  return [...shared, marker, createNode("div.conversations", columns)];
}

function renderResults(item) {
  const [old, next] = [getLeaves(item.old.result), getLeaves(item.new.result)];
  return [...new Set([...old.keys(), ...next.keys()])].map((path) => {
    const shown = renderWordDiff(...formatPair(old.get(path), next.get(path)));
    const cells = [old, next].map((side, n) => (side.has(path) ? shown[n] : createNode("span.muted", "none")));
    return renderPair(path || "result", ...cells);
  });
}

function renderStatus(side) {
  const measures = Object.entries(MEASURES)
    .map(([gauge, formatMeasure]) => side.measures?.[gauge] >= 0 && formatMeasure(side.measures[gauge]));
  const summary = [side.status, ...measures].filter(Boolean).join(" · ");
  return [renderMark(side), " ", createNode("span.muted", summary), side.reason && createNode("p", side.reason)];
}

function renderReadings(item) {
  const gauges = new Set([item.old, item.new].flatMap((side) => Object.keys(side.readings ?? {})));
  const renderReading = (reading) =>
    reading && [renderBadge(reading.mark), "score" in reading && ` ${reading.score}`, reading.reason && createNode("p", reading.reason)];
  const rows = [...gauges].map((gauge) =>
    renderPair(gauge, renderReading(item.old.readings?.[gauge]), renderReading(item.new.readings?.[gauge])));
  return rows.length > 0 && renderSection("Judges", createNode("div.pairs", renderPair("", ...sides), rows));
}

function renderTimelines(item) {
  const both = [item.old, item.new];
  const getKey = ({ kind, text, value, status }) => JSON.stringify([kind, text, value, status]);
  const changed = findUnmatched(...both.map((side) => (side.steps ?? []).map((number) => getKey(steps[number]))));
  const comparable = both.every((side) => side.steps);
  const columns = both.map((side, n) => {
    const isRecording = side.mode === "recording";
    const nodes = (side.steps ?? []).map((number, index) => renderStep(steps[number], comparable && changed[n][index]));
    const renderPhase = (kind, title, items) =>
      items.length > 0 && createNode(`div.phase.${kind}`, createNode("h5", title), createNode("ol", items));
    const rest = isRecording ? "Recorded" : side.cut ? "Regenerated" : "Regenerated from the input";
    return createNode(
      `div.timeline.${n ? "new" : "old"}`,
      createNode("h4", sides[n], createNode("small", [!isRecording && side.mode, side.run].filter(Boolean).join(" · "))),
      side.mode_reason && createNode("p.muted", side.mode_reason),
      !side.steps && createNode("p.muted", "Its events are not in this store."),
      renderPhase("prefix", isRecording ? "Prefix" : "Prefix, replayed: none of it ran again", nodes.slice(0, side.cut)),
      side.cut > 0 && createNode("div.cut", `cut at ${item.mark}`),
      renderPhase(isRecording ? "recorded" : "suffix", rest, nodes.slice(side.cut)),
    );
  });
  return createNode("div.timelines", columns);
}
