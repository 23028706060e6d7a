import type { DeadLetter, GroupSummary, InstanceReport, Stats, StuckKey } from "../index.ts";
import { shortId } from "../ui/words.ts";
import { findGroup, type GlobalOptions, withBus } from "./connect.ts";
import { whyDead } from "./event.ts";
import { printResult, screenWidth } from "./terminal.ts";
import { counted, digits, duration, fields, shortKey, table } from "./text.ts";

const PARKED_SHOWN = 20;

function stuckIn({ reports }: GroupSummary): number {
  return reports.reduce((sum, { stuckCount }) => sum + stuckCount, 0);
}

function ageOf({ backlog, age }: GroupSummary): string {
  if (backlog === 0) return "-";
  return age === undefined ? "?" : duration(age);
}

function overview({ groups, outbox }: Stats, namespace: string): string[] {
  const rows = groups.map((group) => {
    const { name, backlog, dead, parked, instances, bindings } = group;
    return [
      name,
      backlog,
      ageOf(group),
      dead,
      parked.keys,
      parked.events,
      stuckIn(group),
      instances,
      bindings.join(", ") || "-",
    ];
  });
  const head = ["GROUP", "BACKLOG", "AGE", "DEAD", "PARKED", "BEHIND", "STUCK", "INSTANCES", "BINDINGS"];
  const lines = rows.length > 0 ? table(head, rows, screenWidth()) : [`Namespace "${namespace}" has no groups.`];
  if (!outbox || outbox.depth + outbox.refused === 0) return lines;
  const waiting = `${counted(outbox.depth, "event")} waiting, the oldest for ${duration(outbox.age)}`;
  return [...lines, "", `Outbox: ${waiting}; ${digits(outbox.refused)} refused.`];
}

/** 0, 1, 2, 5 reads "0-2,5". */
function ranges(numbers: readonly number[]): string {
  const firsts = numbers.filter((number) => !numbers.includes(number - 1));
  const lasts = numbers.filter((number) => !numbers.includes(number + 1));
  return firsts.map((first, index) => (first === lasts[index] ? first : `${first}-${lasts[index]}`)).join(",") || "-";
}

function instanceRow(report: InstanceReport): (string | number)[] {
  const { id, service, host, pid, running, handled, failed, breaker, partitions, idle } = report;
  return [
    shortId(id),
    service,
    host,
    String(pid),
    running,
    handled,
    failed,
    breaker,
    idle ? "idle" : ranges(partitions),
  ];
}

function whyStuck({ state, attempts, error, nextTry, version, missingVersion }: StuckKey, now: number): string {
  if (state === "waiting-for-version") return `version ${version} waits for version ${missingVersion}`;
  if (state === "running") return `attempt ${attempts + 1} is still running`;
  const wait = Date.parse(nextTry ?? "") - now;
  return `${attempts} failed, next ${wait > 0 ? `in ${duration(wait)}` : "due"}: ${error}`;
}

function stuckRow(stuck: StuckKey, instance: string, now: number): (string | number)[] {
  const { key, type, since, behind } = stuck;
  return [shortKey(key), type, shortId(instance), duration(now - Date.parse(since)), behind, whyStuck(stuck, now)];
}

function parkedRow(letter: DeadLetter, now: number): (string | number)[] {
  const { id, event, failedAt, behind } = letter;
  const age = duration(now - Date.parse(failedAt));
  return [shortKey(event.key), event.type, age, behind, id, whyDead(letter)];
}

/** `letters` has one more than is shown, if there are more. */
function parkedSection({ name, at, parked }: GroupSummary, letters: readonly DeadLetter[]): string[] {
  const rows = letters.slice(0, PARKED_SHOWN).map((letter) => parkedRow(letter, Date.parse(at)));
  const head = ["PARKED KEY", "TYPE", "FOR", "BEHIND", "LETTER", "WHY"];
  const howTo = `To free a key: lanebus dead replay ${name} <letter>, or lanebus dead drop ${name} <letter>.`;
  const lines = rows.length > 0 ? ["", ...table(head, rows, screenWidth()), "", howTo] : [];
  if (letters.length > PARKED_SHOWN) return [...lines, `For the rest: lanebus dead list ${name} --parked --all`];
  const freed = parked.keys - letters.length;
  if (freed <= 0) return lines;
  return [
    ...lines,
    "",
    `${counted(freed, "parked key")} with no letter left will go on when an instance reads the replay or drop.`,
  ];
}

function details(group: GroupSummary): string[] {
  const { name, at, backlog, age, dead, parked, instances, bindings, reports } = group;
  const stuck = reports
    .flatMap(({ id, stuck }) => stuck.map((key) => ({ id, key })))
    .sort((a, b) => Date.parse(a.key.since) - Date.parse(b.key.since))
    .map(({ id, key }) => stuckRow(key, id, Date.parse(at)));
  const lines = fields({
    Group: name,
    Bindings: bindings.join(", ") || "none",
    Backlog: digits(backlog) + (backlog > 0 && age !== undefined ? `, the oldest due for ${duration(age)}` : ""),
    "Dead letters": digits(dead),
    "Parked keys": digits(parked.keys) + (parked.keys > 0 ? `, with ${counted(parked.events, "event")} behind` : ""),
    Instances: instances,
    "Stuck keys":
      digits(stuckIn(group)) + (stuck.length < stuckIn(group) ? `, of which ${stuck.length} are shown` : ""),
  });
  const instanceHead = ["INSTANCE", "SERVICE", "HOST", "PID", "RUNNING", "HANDLED", "FAILED", "BREAKER", "PARTITIONS"];
  if (reports.length > 0) lines.push("", ...table(instanceHead, reports.map(instanceRow)));
  if (stuck.length > 0) lines.push("", ...table(["STUCK KEY", "TYPE", "INSTANCE", "FOR", "BEHIND", "WHY"], stuck));
  return lines;
}

export function groups(name: string | undefined, options: GlobalOptions): Promise<void> {
  return withBus(options, async (bus) => {
    if (name === undefined) {
      const stats = await bus.stats();
      return printResult(options, stats, ...overview(stats, options.namespace));
    }
    const group = await findGroup(bus, name);
    const showsKeys = group.parked.keys > 0 && !options.json;
    const letters = showsKeys ? await bus.deadLetters(name).list({ parked: true, limit: PARKED_SHOWN + 1 }) : [];
    return printResult(options, group, ...details(group), ...parkedSection(group, letters));
  });
}
