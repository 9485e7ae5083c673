const REFRESH_MS = 2000;
const PAGE_SIZE = 50;
const MAX_POOLS = 24;
const NO_ANSWER = "The server doesn't answer.";
const ENDINGS = {
  released: "It was destroyed.",
  owner_died: "Its owner died.",
  expired: "Its deadline passed.",
  idle: "It was idle for too long.",
  create_failed: "It was never finished.",
  retired: "Its pool removed it.",
};

const view = {
  cursors: [""],
  page: { items: [] },
  chosen: null, // the sandbox that is highlighted, described and offered for destruction
  doomed: null, // the one that the open dialog asks about
  clockSkew: 0,
  round: 0,
  timer: 0,
};
const $ = (id) => document.getElementById(id);

// Building blocks. Text only ever enters the page as text nodes.

function element(tag, classes, ...children) {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

function drawing(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Changes only what differs, so that focus, a selection or a click survives a refresh. */
function update(parent, wanted) {
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.hasChildNodes() && old.cloneNode().isEqualNode(node.cloneNode())) {
      update(old, [...node.childNodes]);
    } else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h ${Math.floor((whole % 3600) / 60)}m`;
  return `${Math.floor(whole / 86400)}d ${Math.floor((whole % 86400) / 3600)}h`;
}

function amount(kind, value) {
  const round = (number) => number.toLocaleString("en", { maximumFractionDigits: 2 });
  return kind === "memory" || kind === "disk" ? `${round(value / 2 ** 30)} GiB` : round(value);
}

const nameOf = (box) => box.name ?? box.id;
const imageOf = (each) => each.image?.replace(/(@sha256:\w{12})\w+$/, "$1");
const secondsSince = (time) => (Date.now() + view.clockSkew - Date.parse(time)) / 1000;
const dash = () => element("span", "faint", "–");
const status = (tone, text = tone) => element("span", `status ${tone}`, text);
const chips = (labels) =>
  Object.entries(labels).map(([key, value]) => element("span", "chip plain", `${key}=${value}`));

// The API

const refusal = (status, message) => Object.assign(new Error(message), { status });

async function ask(path, method = "GET") {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const signal = AbortSignal.timeout(method === "GET" ? 15_000 : 120_000);
  const response = await fetch(`v1/${path}`, { method, headers, signal });
  const body = response.status === 204 ? null : await response.json();
  if (!response.ok) throw refusal(response.status, body.message);
  return body;
}

/** For what may go between one request and the next. */
function orNothing(error) {
  if (error.status !== 404) throw error;
  return null;
}

/** A comma ends a value only before another KEY=. In quotes, a value may hold that too. */
function parseLabels(text) {
  const pair = /[\s,]*([^\s=,]+)\s*=\s*(?:"([^"]*)"|(?!["\s])(.*?))\s*(?=,[\s,]*(?:[^\s=,]+\s*=|$)|$)/gy;
  const pairs = [...text.matchAll(pair)];
  const rest = text.slice(pairs.map(([whole]) => whole).join("").length).replace(/^[\s,]+/, "");
  if (rest) throw refusal(400, `“${rest}” is no label: write KEY=VALUE, or KEY="VALUE".`);
  return pairs.map(([, key, quoted, bare]) => `${key}=${quoted ?? bare}`);
}

/** A filter that can't be understood matches nothing, and says why. */
async function findSandboxes() {
  const query = new URLSearchParams({ page_size: PAGE_SIZE, cursor: view.cursors.at(-1) });
  if ($("status").value) query.append("status", $("status").value);
  if ($("owner").value) query.append("label", `sandlease.owner=${$("owner").value}`);
  try {
    for (const label of parseLabels($("labels").value)) query.append("label", label);
    return await ask(`sandboxes?${query}`);
  } catch (error) {
    if (error.status !== 400) throw error;
    return { items: [], problem: error.message };
  }
}

async function refresh() {
  clearTimeout(view.timer);
  const round = ++view.round;
  if (!sessionStorage.getItem("token")) return showSignIn("");
  try {
    const [server, pools, sandboxes, chosen] = await Promise.all([
      ask("server"),
      ask("pools?page_size=1000"),
      findSandboxes(),
      view.chosen && ask(`sandboxes/${view.chosen.id}`).catch(orNothing),
    ]);
    const charted = pools.items.slice(0, MAX_POOLS);
    const histories = await Promise.all(
      charted.map((pool) => ask(`pools/${encodeURIComponent(pool.name)}/history`).catch(orNothing)),
    );
    if (round !== view.round) return;
    view.clockSkew = Date.parse(server.time) - Date.now();
    showServer(server, pools.items);
    update($("pools"), charted.map((pool, index) => poolCard(pool, histories[index] ?? [])));
    $("no-pools").hidden = charted.length > 0;
    $("pools-title").textContent =
      charted.length < pools.items.length ? `Pools: the newest ${MAX_POOLS}` : "Pools";
    view.page = sandboxes;
    choose(chosen);
    showHealth(null);
    $("sign-in").hidden = true;
    $("fleet").hidden = false;
  } catch (error) {
    if (round !== view.round) return;
    if (error.status === 401) return showSignIn("That token is unknown or was revoked.");
    // Until the server has accepted the token, there is nothing to show.
    if ($("fleet").hidden) return showSignIn(error.status ? error.message : NO_ANSWER);
    showHealth(error);
  }
  if (!document.hidden) view.timer = setTimeout(refresh, REFRESH_MS);
}

// The page

/** Nothing of what the last token saw stays in the page. */
function showSignIn(problem) {
  sessionStorage.removeItem("token");
  clearTimeout(view.timer);
  Object.assign(view, { cursors: [""], page: { items: [] }, chosen: null, round: view.round + 1 });
  closeDialog();
  const parts = "about who totals allowed pools owner sandboxes detail-name facts timeline";
  for (const id of parts.split(" ")) $(id).replaceChildren();
  $("labels").value = $("status").value = "";
  $("fleet").hidden = true;
  $("sign-in").hidden = false;
  $("sign-in-problem").textContent = problem;
  $("token").focus();
}

function showHealth(error) {
  const isOffline = error && !error.status;
  $("pulse").className = `status ${isOffline ? "offline" : "live"}`;
  $("pulse").textContent = isOffline ? "Offline" : "Live";
  $("problem").textContent = isOffline
    ? `${NO_ANSWER} This is what it last said.`
    : (error?.message ?? "");
}

function showServer(server, pools) {
  $("about").textContent = `${server.providers.join(", ")} · version ${server.version}`;
  $("who").textContent = server.admin ? `${server.token} (admin)` : server.token;
  const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);
  const having = (wanted) => sum(server.counts.filter((c) => c.status === wanted), "sandboxes");
  const total = (tone, title, count) =>
    element("div", "", element("dt", "", status(tone, title)), element("dd", "", count));
  update($("totals"), [
    total("running", "Running", having("running")),
    total("paused", "Paused", having("paused")),
    total("stopped", "Stopped", having("stopped")),
    total("failed", "Failed", having("failed")),
    total("ready", "Ready in pools", sum(pools, "ready")),
    total("claimed", "Claimed", sum(pools, "claimed")),
    total("plain", "Claims waiting", sum(pools, "waiting")),
  ]);

  const used = Object.entries(server.quota).map(
    ([kind, { used, most }]) => `${kind} ${amount(kind, used)} of ${amount(kind, most)}`,
  );
  const defaults = server.default_limits
    .filter((limit) => limit.provider === server.providers[0])
    .map(({ option, value }) => `${option} ${value ? amount(option, value) : "not set"}`);
  $("allowed").textContent = `Quota: ${used.join(" · ")}. Default limits: ${defaults.join(" · ")}.`;

  const chosen = $("owner").value;
  const owners = new Set([chosen, ...server.counts.map((count) => count.owner)].filter(Boolean));
  const options = [...owners].sort().map((owner) => new Option(owner, owner));
  update($("owner"), [new Option("Every owner", ""), ...options]);
  $("owner").value = chosen;
  $("owner").hidden = !server.admin;
}

function poolCard(pool, history) {
  const facts = [imageOf(pool) ?? pool.provider, `keeps ${pool.size}`];
  if (pool.max_size) facts.push(`at most ${pool.max_size}`);
  if (pool.status === "draining") facts.push("draining");
  const legend = [status("ready", `${pool.ready} ready`), status("claimed", `${pool.claimed} claimed`)];
  if (pool.starting) legend.push(status("starting", `${pool.starting} starting`));
  if (pool.waiting) legend.push(status("plain", `${pool.waiting} waiting`));
  return element(
    "article",
    "card pool",
    element("div", "heading", element("h3", "", pool.name), element("span", "faint", facts.join(" · "))),
    element("div", "legend", ...legend),
    chart(pool, history),
    pool.error && element("p", "problem", pool.error),
  );
}

function chart(pool, history) {
  const samples = history.map((sample) => ({ ...sample, age: secondsSince(sample.time) }));
  samples.push({ ...pool, age: 0 });
  const minutes = Math.min(10, Math.max(1, Math.ceil(samples[0].age / 60)));
  const peak = Math.max(pool.size, ...samples.flatMap((each) => [each.ready, each.claimed]));
  const top = 2 * Math.ceil((peak + 1) / 2);
  const x = (sample) => Math.max(0, 100 - (100 * sample.age) / (60 * minutes)).toFixed(2);
  const y = (count) => (100 - (100 * count) / top).toFixed(2);
  const series = (key) => {
    const steps = samples.map((sample) => `H${x(sample)}V${y(sample[key])}`).join("");
    const line = `M${x(samples[0])} ${y(samples[0][key])}${steps}`;
    return [
      drawing("path", { class: `area ${key}`, d: `${line}V100H${x(samples[0])}Z` }),
      drawing("path", { class: key, d: line }),
    ];
  };
  const plot = drawing(
    "svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Ready and claimed members over ${minutes} min`,
    },
    drawing("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
    ...series("claimed"),
    ...series("ready"),
  );
  const axis = (direction, ...marks) =>
    element("div", `axis ${direction}`, ...marks.map((mark) => element("span", "", mark)));
  return element("div", "chart", axis("up", top, 0), plot, axis("along", `${minutes} min ago`, "now"));
}

/** The highlight and the details change together, without waiting for the server. */
function choose(box) {
  view.chosen = box;
  showSandboxes(view.page);
  showDetail(box);
}

function showSandboxes(page) {
  update($("sandboxes"), page.items.map(sandboxRow));
  $("no-sandboxes").hidden = page.items.length > 0;
  $("no-sandboxes").textContent = page.problem ?? "No sandbox matches.";
  $("labels").ariaInvalid = Boolean(page.problem);
  $("newer").disabled = view.cursors.length === 1;
  $("older").disabled = !page.next_cursor;
}

function sandboxRow(box) {
  const origin = box.pool ? `${box.spare ? "in" : "from"} ${box.pool}` : imageOf(box);
  const lifetime = secondsSince(box.created_at) - (box.ended_at ? secondsSince(box.ended_at) : 0);
  const errorTone = ["failed", "stopped"].includes(box.status) ? "fatal" : "warning";
  const row = element(
    "tr",
    box.id === view.chosen?.id ? "chosen" : "",
    element(
      "td",
      "",
      element("button", "quiet", nameOf(box)),
      element("small", "", [box.name && box.id, origin ?? box.provider].filter(Boolean).join(" · ")),
    ),
    element("td", "", status(box.spare && box.status === "running" ? "ready" : box.status)),
    element("td", "", box.owner ?? dash()),
    element("td", "optional", ...chips(box.labels)),
    element("td", "number", span(lifetime)),
    element("td", "number", deadline(box)),
    element("td", "number", box.error_count ? element("span", `chip ${errorTone}`, box.error_count) : dash()),
  );
  row.dataset.id = box.id;
  return row;
}

function deadline(box) {
  return box.expires_in == null || box.ended_at ? dash() : `in ${span(box.expires_in)}`;
}

function showDetail(box) {
  $("detail").hidden = !box;
  if (!box) return;
  $("detail-name").textContent = nameOf(box);
  $("destroy").hidden = box.status === "deleted";
  const facts = {
    Id: [element("code", "", box.id)],
    Status: [status(box.status)],
    Owner: [box.owner],
    Provider: [box.provider],
    Image: [imageOf(box)],
    Pool: [box.pool],
    Network: [[box.network].flat().join(", ")],
    Deadline: [deadline(box)],
    Labels: chips(box.labels),
  };
  update(
    $("facts"),
    Object.entries(facts)
      .filter(([, [first]]) => first)
      .flatMap(([title, values]) => [element("dt", "", title), element("dd", "", ...values)]),
  );

  const entries = [
    moment("running", "Created", box.created_at),
    ...box.errors.map((error) => {
      const boot = box.instance > 1 ? ` (boot ${error.instance})` : "";
      const title = error.fatal ? `${error.code}, fatal` : error.code;
      return moment(error.fatal ? "fatal" : "warning", title, error.time, error.message + boot);
    }),
  ];
  if (box.ended_at) entries.push(moment("plain", "Ended", box.ended_at, ENDINGS[box.end_reason]));
  update($("timeline"), entries);
}

function moment(tone, title, time, text) {
  const when = element("time", "faint", `${span(secondsSince(time))} ago`);
  when.title = new Date(time).toLocaleString();
  const heading = element("div", "heading", element("b", "", title), when);
  return element("li", tone, heading, text && element("p", "faint", text));
}

/** Once a destroy has been sent, nothing can keep the sandbox, so nothing offers to. */
function showDialog(step, problem = "") {
  const isWaiting = step === "waiting";
  $("question").textContent = `Destroy ${nameOf(view.doomed)}?`;
  $("destroy-problem").textContent = problem;
  $("keep").textContent = step === "asking" ? "Keep it" : "Close";
  $("confirm").textContent = { asking: "Destroy", waiting: "Destroying…", failed: "Try again" }[step];
  $("keep").disabled = $("confirm").disabled = isWaiting;
  $("confirmation").setAttribute("closedby", isWaiting ? "none" : "closerequest");
  if (!$("confirmation").open) $("confirmation").showModal();
}

function closeDialog() {
  view.doomed = null;
  $("confirmation").close();
  $("question").textContent = $("destroy-problem").textContent = "";
}

// What the user does

function on(id, event, change) {
  $(id).addEventListener(event, async (happening) => {
    await change(happening);
    refresh();
  });
}

on("sign-in", "submit", (event) => {
  event.preventDefault();
  // Only these characters can stand in a header, and no token has others.
  sessionStorage.setItem("token", $("token").value.trim().replace(/[^!-~]/g, "?") || "?");
  $("token").value = "";
});
on("sandboxes", "click", (event) => {
  const { id } = event.target.closest("tr").dataset;
  if (id !== view.chosen?.id) choose(view.page.items.find((box) => box.id === id));
});
on("close", "click", () => choose(null));
on("older", "click", () => {
  if (view.page.next_cursor !== view.cursors.at(-1)) view.cursors.push(view.page.next_cursor);
});
on("newer", "click", () => view.cursors.length > 1 && view.cursors.pop());
for (const filter of ["status", "owner", "labels"]) on(filter, "input", () => (view.cursors = [""]));

$("sign-out").addEventListener("click", () => showSignIn(""));
$("destroy").addEventListener("click", () => {
  view.doomed = view.chosen;
  showDialog("asking");
});
$("keep").addEventListener("click", closeDialog);
$("confirmation").addEventListener("cancel", (event) => $("keep").disabled && event.preventDefault());
on("confirm", "click", async () => {
  const box = view.doomed;
  showDialog("waiting");
  const error = await ask(`sandboxes/${box.id}`, "DELETE").then(() => null, (error) => error);
  if (view.doomed !== box) return;
  if (!error) return closeDialog();
  const unknown = `${NO_ANSWER} The sandbox may be destroyed all the same.`;
  showDialog("failed", error.status ? `That failed: ${error.message}` : unknown);
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
