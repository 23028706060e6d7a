import { hasCode, LanebusError } from "../../errors.ts";
import { readOrUnreadable } from "../../event/envelope.ts";
import { sleep } from "../../support/time.ts";
import { together } from "../../transport/duty.ts";
import { FaultSet } from "../../transport/faults.ts";
import type { Tenure } from "../../transport/port.ts";
import { Reopening } from "../../transport/reopening.ts";
import { DelayScan, type ScanSetup } from "./delay-scan.ts";
import { dueOf } from "./delays.ts";
import { Header } from "./names.ts";
import type { Waiting } from "./timetable.ts";
import { headersOf, type Message, type Writer } from "./writer.ts";

const OUTAGE_PAUSE = 100;
const REFUSAL_PAUSE = 1000;

interface ForwarderSetup extends ScanSetup {
  readonly writer: Writer;
  report(error: LanebusError): void;
}

/** A delayed message, as it goes into the event stream. */
interface Copy extends Message {
  readonly waiting: Waiting;
}

/** The server can refuse one message and take the next, so a round has one of each key. */
function inRounds(copies: readonly Copy[]): Copy[][] {
  const rounds: Copy[][] = [];
  const counts = new Map<string, number>();
  for (const copy of copies) {
    const { key } = readOrUnreadable("", "", copy.body);
    const round = key === undefined ? 0 : (counts.get(key) ?? 0);
    if (key !== undefined) counts.set(key, round + 1);
    rounds[round] ??= [];
    rounds[round].push(copy);
  }
  return rounds;
}

/** Moves delayed events to the event stream as they fall due. */
export class Forwarder {
  readonly #setup: ForwarderSetup;
  readonly #faults: FaultSet;

  constructor(setup: ForwarderSetup) {
    this.#setup = setup;
    // Publishers and the heartbeat report these.
    this.#faults = new FaultSet((error) => {
      if (error.code !== "UNAVAILABLE" && error.code !== "BROKER_FULL") setup.report(error);
    });
  }

  async run(tenure: Tenure): Promise<void> {
    const scans = new Reopening(() => DelayScan.open(this.#setup), tenure.draining, this.#faults);
    while (!tenure.draining.aborted) {
      await scans.use((scan) =>
        together(tenure, ({ draining }) => [scan.read(draining), this.#follow(scan, draining)]),
      );
      await scans.close();
    }
  }

  async #follow(scan: DelayScan, stop: AbortSignal): Promise<void> {
    for (let batch = await scan.takeDue(stop); batch; batch = await scan.takeDue(stop)) {
      const copies = await Promise.all(batch.map((waiting) => this.#fetch(scan, waiting)));
      const refusal = await this.#forward(scan, copies.flat(), stop);
      if (!refusal) this.#faults.clear(this);
      else {
        this.#faults.set(this, refusal);
        await sleep(refusal.code === "UNAVAILABLE" ? OUTAGE_PAUSE : REFUSAL_PAUSE, stop);
      }
    }
  }

  /** Only now, so that an event which was deleted while it waited stays deleted. */
  async #fetch(scan: DelayScan, waiting: Waiting): Promise<Copy | []> {
    const { names, streams } = this.#setup;
    const { sequence, due } = waiting;
    const stored = await streams.get("delayed", { seq: sequence });
    // A stream that was made anew has other messages under the same numbers.
    if (!stored || Math.abs(dueOf(stored.time.getTime(), stored.header) - due) >= 2) {
      // The server gives the same answer when it fails to read a message.
      scan.passOver(waiting);
      return [];
    }
    const { route, to, type } = names.addressOf(stored.subject);
    const headers = headersOf({
      // The same each time, so that a copy whose confirmation was lost is not stored twice.
      [Header.messageId]: `${sequence}@${due}`,
      [Header.due]: Math.ceil(due),
      [Header.note]: stored.header.get(Header.note) || undefined,
    });
    return { subject: names.event("events", route, to, type), body: stored.data, headers, waiting };
  }

  /** Goes no further than a round with a refusal, and gives that. */
  async #forward(scan: DelayScan, copies: readonly Copy[], stop: AbortSignal): Promise<LanebusError | undefined> {
    const forwarded: Waiting[] = [];
    let refusal: LanebusError | undefined;
    for (const round of inRounds(copies)) {
      const receipts = refusal || stop.aborted ? [] : await this.#setup.writer.write(round);
      for (const [index, { waiting }] of round.entries()) {
        const receipt = receipts[index];
        if (receipt instanceof LanebusError) refusal = receipt;
        if (receipt && !(receipt instanceof LanebusError)) forwarded.push(waiting);
        else if (hasCode(receipt, "EVENT_TOO_LARGE")) scan.passOver(waiting);
        else scan.putBack(waiting);
      }
    }
    scan.settle(forwarded);
    return refusal;
  }
}
