import { bar, byId, counted, element } from "./dom.js";

let models = [];
let messages = [];
let running = null;

export function offerModels(all) {
  const able = all.filter((one) => one.task === "generate");
  if (JSON.stringify(able.map((one) => one.id)) !== JSON.stringify(models.map((one) => one.id))) {
    const chosen = byId("model").value;
    byId("model").replaceChildren(...able.map(({ id }) => new Option(id, id, false, id === chosen)));
  }
  models = able;
  byId("send").disabled = !able.length;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n\n");
    rest = whole.pop();
    for (const one of whole) if (one.startsWith("data: {")) yield JSON.parse(one.slice(6));
  }
}

function drawTimings(timings, usage) {
  const phases = ["queue", "prefill", "decode"].map((kind) => [kind, timings[`${kind}_seconds`]]);
  const total = phases.reduce((sum, [, seconds]) => sum + seconds, 0);
  const facts = [
    `${usage.prompt_tokens} tokens in, of which ${timings.cached_tokens} cached`,
    `${usage.completion_tokens} out`,
    counted(timings.preemptions, "preemption"),
    counted(timings.failovers, "failover"),
  ];
  const label = ([kind, seconds]) =>
    element("small", "", element("i", kind), `${kind} ${seconds.toFixed(2)} s`);
  return element(
    "div",
    "timings",
    bar(...phases.map(([kind, seconds]) => [kind, seconds / total])),
    element("div", "legend", phases.map(label)),
    element("small", "", facts.join("; ")),
  );
}

async function answer(ask, text, signal) {
  const model = models.find((one) => one.id === byId("model").value);
  const asked = [...messages, { role: "user", content: text }];
  const [path, prompt] = model.has_chat_template
    ? ["v1/chat/completions", { messages: asked }]
    : ["v1/completions", { prompt: text, max_tokens: 256 }];
  const body = { ...prompt, model: model.id, stream: true, stream_options: { include_usage: true } };
  const [thought, words] = [element("p", "thought"), element("p", "words")];
  const turn = element("div", "turn assistant", thought, words);
  const turns = byId("turns");
  turns.append(element("div", "turn user", element("p", "", text)), turn);
  try {
    const response = await ask(path, { method: "POST", body: JSON.stringify(body), signal });
    for await (const { error, choices, usage, timings } of events(response)) {
      if (error) throw new Error(error.message);
      const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 120;
      for (const { delta, text } of choices) {
        thought.textContent += delta?.reasoning ?? "";
        words.textContent += delta?.content ?? text ?? "";
      }
      if (usage) turn.append(drawTimings(timings, usage));
      if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) turn.append(element("p", "error", error.message));
  }
  if (turn.isConnected && words.textContent) {
    messages = [...asked, { role: "assistant", content: words.textContent }];
  }
}

export function startChat(ask) {
  byId("chat-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return running.abort();
    const text = byId("prompt").value;
    if (!text.trim() || !models.length) return;
    byId("prompt").value = "";
    byId("send").textContent = "Stop";
    await answer(ask, text, (running = new AbortController()).signal);
    running = null;
    byId("send").textContent = "Send";
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) byId("chat-form").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    byId("turns").replaceChildren();
  });
}
