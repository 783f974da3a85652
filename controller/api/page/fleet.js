import { bar, byId, counted, element } from "./dom.js";

let earlier = { workers: new Map(), time: 0 };

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const percent = (share) => `${Math.round(100 * (share || 0))}%`;
const colour = (worker) => `hue-${worker.id % 8}`;

function size(bytes) {
  const gibibytes = bytes / 2 ** 30;
  return gibibytes >= 1 ? `${gibibytes.toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

function list(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(",");
}

function drawNode(node, workers) {
  const held = (worker) => worker.resident_memory.find((one) => one.node === node.id)?.bytes ?? 0;
  const cpus = node.cpus.map((cpu) => {
    const users = workers.filter((one) => one.cpus.includes(cpu));
    const busy = users.find((one) => one.running);
    const made = element("span", users.length ? `${colour(busy ?? users[0])} ${busy ? "" : "idle"}` : "");
    made.title = [`CPU ${cpu}`, ...users.map((one) => `worker ${one.id}`)].join(", ");
    return made;
  });
  return element(
    "div",
    `node ${node.kind === "hbm" ? "hbm" : ""}`,
    element("div", "line", element("b", "", `node ${node.id}`), node.kind.toUpperCase()),
    element("div", "cpus", cpus),
    bar(...workers.map((one) => [colour(one), held(one) / node.total_bytes])),
    element("small", "", `${size(sum(workers.map(held)))} of ${size(node.total_bytes)}`),
  );
}

function drawWorker(worker, speed) {
  const cache = worker.kv_cache;
  const [used, cached] = [cache.used_blocks, cache.cached_blocks].map((n) => n / cache.total_blocks);
  const load = `${worker.running} running, ${worker.waiting} waiting, ${speed.toFixed(0)} tokens/s`;
  const hits = percent(worker.cached_tokens / worker.prompt_tokens);
  const memory = size(sum(worker.resident_memory.map((one) => one.bytes)));
  return element(
    "div",
    `worker ${colour(worker)}`,
    element(
      "div",
      "line",
      element("b", "", `worker ${worker.id}`),
      element("span", `badge ${worker.state === "ready" ? "good" : "warning"}`, worker.state),
    ),
    element("div", "name", worker.model),
    element("small", "", `CPUs ${list(worker.cpus)}, ${worker.instruction_set}, ${memory}`),
    element("div", "load", load),
    bar(["used", used], ["cached", cached]),
    element("small", "", `KV cache ${percent(used)} used, ${percent(cached)} kept; ${hits} hits`),
  );
}

function drawHost(host, workers, speeds) {
  const sockets = [...new Set(host.nodes.map((node) => node.socket))].map((socket) => {
    const nodes = host.nodes.filter((node) => node.socket === socket);
    const drawn = element("div", "nodes", nodes.map((node) => drawNode(node, workers)));
    return element("div", "socket", element("small", "", `socket ${socket}`), drawn);
  });
  return element(
    "div",
    "card host",
    element("h3", "", host.name || "this host"),
    element("div", "sockets", sockets),
    element("div", "workers", workers.map((one) => drawWorker(one, speeds.get(one.id)))),
  );
}

function drawModel(model, status) {
  const own = status.models.find((one) => one.name === (model.parent ?? model.id));
  if (!own) return null;
  const facts = model.parent
    ? `adapter on ${model.parent}`
    : `${own.weights}, context ${own.max_model_len}, ${own.queued} queued, ${own.state}`;
  const line = `${model.task}, ${facts}, ${model.digest.slice(0, 12)}`;
  return element("div", "model", element("b", "name", model.id), element("small", "", line));
}

export function drawFleet(status, models) {
  const seconds = (performance.now() - earlier.time) / 1000;
  const speeds = new Map();
  for (const { id, generated_tokens: tokens } of status.workers) {
    speeds.set(id, Math.max(0, tokens - (earlier.workers.get(id) ?? tokens)) / seconds);
  }
  const tokens = status.workers.map((one) => [one.id, one.generated_tokens]);
  earlier = { workers: new Map(tokens), time: performance.now() };
  const speed = sum([...speeds.values()]).toFixed(0);
  const workers = counted(status.workers.length, "worker");
  const summary = `${workers}, ${status.queued} queued, ${speed} tokens/s, version ${status.version}`;
  byId("summary").textContent = summary;
  const hosts = status.hosts.map((host) =>
    drawHost(host, status.workers.filter((one) => one.host === host.name), speeds),
  );
  const none = element("div", "card", "No host has joined yet.");
  byId("hosts").replaceChildren(...(hosts.length ? hosts : [none]));
  byId("models").replaceChildren(...models.map((one) => drawModel(one, status)).filter(Boolean));
}
