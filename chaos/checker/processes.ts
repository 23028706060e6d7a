import type { Entry } from "../history.ts";
import type { Findings } from "./findings.ts";
import { TAKEOVER_TIME } from "./healing.ts";
import { Table } from "./table.ts";

/** A process that is out of touch for less than this keeps its leases. */
const SHORTEST_LAPSE = 3000;
/** From a thaw until the process must have found out what it has lost. */
const WAKING_TIME = 2000;
/** The process of a fault that strikes them all. */
const BROKER = 0;

interface Process {
  readonly id: number;
  alive: boolean;
  healthy: boolean;
  stopping: boolean;
  frozen: boolean;
  frozenAt: number;
  thawedAt: number;
  /** It has handled nothing since its thaw. */
  waking: boolean;
  openFaults: number;
  /** The latest spell of faults, with the time to reconnect, in which it may have renewed no lease. */
  troubledSince: number;
  troubledUntil: number;
}

/** Finds `process`, and knows what a freeze can excuse. */
export class Processes extends Table<Process> {
  readonly #findings: Findings;

  constructor(findings: Findings) {
    super((id) => ({
      id,
      alive: true,
      healthy: id === BROKER,
      stopping: false,
      frozen: false,
      frozenAt: -Infinity,
      thawedAt: -Infinity,
      waking: false,
      openFaults: 0,
      troubledSince: Infinity,
      troubledUntil: -Infinity,
    }));
    this.#findings = findings;
  }

  get unwell(): Process[] {
    return this.all().filter(({ alive, healthy }) => alive && !healthy);
  }

  take({ kind, at, process: id }: Entry): void {
    const process = this.of(id);
    if ((kind === "harm" || kind === "freeze") && process.openFaults++ === 0 && at > process.troubledUntil)
      process.troubledSince = at;
    if (kind === "mend" || kind === "thaw") {
      process.openFaults--;
      process.troubledUntil = Math.max(process.troubledUntil, at + (kind === "thaw" ? WAKING_TIME : TAKEOVER_TIME));
    }
    if (kind === "healthy" || kind === "unhealthy") process.healthy = kind === "healthy";
    if (kind === "stop") Object.assign(process, { stopping: true, healthy: false });
    if (kind === "freeze") Object.assign(process, { frozen: true, frozenAt: at });
    if (kind === "thaw") Object.assign(process, { frozen: false, thawedAt: at, waking: true });
    if (kind === "kill" || kind === "exit" || kind === "crash") process.alive = false;
    if (kind === "crash") this.#findings.add("process", at, `Process ${id} ended by itself`);
  }

  /** Whether, at `at`, the call's process is dead, or has slept through the end of its lease. */
  couldNotAbort(call: Entry, at: number): boolean {
    const process = this.of(call.process);
    const isAsleep = process.frozen || (call.at <= process.thawedAt && at - process.thawedAt <= WAKING_TIME);
    return !process.alive || (isAsleep && this.#mayHaveLapsed(process, at));
  }

  /** A freeze can fall between a handler's call and its first line, so one call may be older than it looks. */
  mayPredate(call: Entry, other: Entry): boolean {
    const process = this.of(call.process);
    const isFirstAwake = process.waking && call.at - process.thawedAt <= WAKING_TIME;
    const wasOvertaken = other.process !== call.process && other.at >= process.frozenAt;
    return isFirstAwake && wasOvertaken && this.#mayHaveLapsed(process, other.at);
  }

  finish(at: number): void {
    for (const { id, stopping } of this.unwell)
      this.#findings.add("process", at, `Process ${id} never ${stopping ? "exited" : "got well"}`);
  }

  #mayHaveLapsed(process: Process, at: number): boolean {
    return [process, this.of(BROKER)].some(
      ({ openFaults, troubledSince, troubledUntil }) =>
        at - troubledSince >= SHORTEST_LAPSE && (openFaults > 0 || at <= troubledUntil),
    );
  }
}
