import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { type Bus, createBus, type Transport } from "lanebus";
import { fromUrl } from "lanebus/url";
import { type Copy, copyAsProcess, copyInProcess, type Observer } from "./copies.ts";
import { GROUPS, type GroupName, PRICES, TicketCreated, TicketUpdated } from "./events.ts";
import { History } from "./history.ts";
import { Progress } from "./progress.ts";
import type { Report } from "./service.ts";

const TICKET_IDS = Array.from({ length: 400 }, (_, index) => `ticket-${index + 1}`);
const EVENTS = TICKET_IDS.length * PRICES.length;
const COPIES: Record<string, GroupName> = {
  "orders-1": "orders",
  "orders-2": "orders",
  "orders-3": "orders",
  audit: "audit",
};
/** Orders cannot save this price until the ticket's row is repaired, so the key is parked with its last price behind it. */
const DAMAGED = { id: "ticket-7", price: 10, behind: 1 };
const STALL_TIME = 45_000;

function seconds(since: number): string {
  return `${((performance.now() - since) / 1000).toFixed(1)} s`;
}

/** One run of the demo, in a namespace of its own. */
export class Run {
  readonly #url: string;
  readonly #transport: Transport;
  readonly #inProcess: boolean;
  readonly #namespace = `demo-${randomUUID().slice(0, 8)}`;
  readonly #bus: Bus;
  readonly #copies = new Map<string, Copy>();
  readonly #histories = { orders: new History(TICKET_IDS), audit: new History(TICKET_IDS) };
  readonly #progress = new Progress(EVENTS);
  #activeAt = performance.now();
  #removed: { name: string; at: number; orphans: Set<string> } | undefined;
  #isRepaired = false;
  #failure: unknown;

  constructor(url: string) {
    this.#url = url;
    this.#transport = fromUrl(url);
    this.#inProcess = this.#transport.name === "memory";
    this.#bus = createBus({ transport: this.#transport, namespace: this.#namespace, service: "tickets" });
  }

  /** Gives every breach of order, and every loss. */
  async perform(): Promise<string[]> {
    // A wrong address fails here, before any process is started.
    await this.#bus.setup();
    const where = this.#inProcess ? "in one process" : "each a process";
    console.log(`${TICKET_IDS.length} tickets, each priced ${PRICES.join(", then ")}, on ${this.#transport.name}`);
    console.log(`Namespace ${this.#namespace}: 3 copies of orders and 1 of audit, ${where}\n`);

    this.#startCopies();
    await this.#watch(Promise.all([...this.#copies.values()].map((copy) => copy.ready)));
    const startedAt = performance.now();
    await this.#watch(this.#publish());
    this.#progress.say(
      `Published ${EVENTS - DAMAGED.behind} events in ${Math.round(performance.now() - startedAt)} ms`,
    );
    const settled = (await this.#freeParkedKey()) && (await this.#until(() => this.#isSettled()));
    this.#summarize(startedAt);

    const found = GROUPS.flatMap((group) => this.#histories[group].violations().map((text) => `${group}: ${text}`));
    return settled ? found : [`Stalled: no handler ran for ${STALL_TIME / 1000} s, with events left`, ...found];
  }

  abort(reason: unknown): void {
    this.#failure ??= reason;
  }

  async cleanUp(): Promise<void> {
    this.#progress.clear();
    await Promise.all([...this.#copies.values()].map((copy) => copy.stop()));
    // With no copy, the broker was never reached.
    await (this.#copies.size > 0 ? this.#bus.deleteNamespace() : this.#bus.stop());
  }

  #startCopies(): void {
    for (const [name, group] of Object.entries(COPIES)) {
      const settings = { namespace: this.#namespace, group };
      const observer: Observer = {
        report: (report) => {
          if (this.#refuses(group, report)) return false;
          this.#observe(name, group, report);
          return true;
        },
        died: (error) => this.abort(error),
      };
      const copy = this.#inProcess
        ? copyInProcess(this.#transport, settings, observer)
        : copyAsProcess(this.#url, settings, observer);
      this.#copies.set(name, copy);
    }
  }

  /** No publish waits for another: a key's order is the order of the calls. */
  #publish(): Promise<unknown> {
    const publishes = TICKET_IDS.flatMap((id) =>
      PRICES.slice(0, id === DAMAGED.id ? -DAMAGED.behind : undefined).map((price, step) =>
        this.#bus.publish(step === 0 ? TicketCreated : TicketUpdated, { id, price }),
      ),
    );
    return Promise.all(publishes);
  }

  #refuses(group: GroupName, report: Report): boolean {
    if (this.#isRepaired || group !== "orders" || report.kind !== "began") return false;
    return report.ticket.id === DAMAGED.id && report.ticket.price === DAMAGED.price;
  }

  /** Does as an operator would, once every other ticket is done. False after a stall. */
  async #freeParkedKey(): Promise<boolean> {
    const letters = this.#bus.deadLetters("orders");
    if (!(await this.#until(() => this.#isSettled(1 + DAMAGED.behind)))) return false;
    for (const { event, error, behind } of await letters.list({ parked: true })) {
      this.#progress.say(`${event.key} is parked in orders, with ${behind} behind its dead letter: ${error.message}`);
    }
    this.#isRepaired = true;
    const count = await letters.replay({ key: DAMAGED.id });
    this.#progress.say(
      `Every other ticket is done. Repaired the row and replayed ${count} letter, which frees the key`,
    );
    return true;
  }

  #observe(name: string, group: GroupName, report: Report): void {
    const history = this.#histories[group];
    if (report.kind === "fault") {
      this.#progress.say(`${name}: ${report.message}`);
      if (report.code === "OWNERSHIP_LOST" || report.code === "UNAVAILABLE") history.crashed(name);
      return;
    }
    this.#activeAt = performance.now();
    history.record(name, report.kind, report.ticket);
    if (group !== "orders" || report.kind !== "began") return;
    if (this.#removed) this.#noteTakeover(name, report.ticket.id);
    // This copy's handler is waiting for our answer, so it is sure to have work in hand.
    else if (history.saved >= EVENTS / 2) this.#remove(name);
  }

  #remove(name: string): void {
    const { orders } = this.#histories;
    const inHand = orders.runningIn(name);
    this.#removed = { name, at: performance.now(), orphans: new Set(this.#inProcess ? [] : inHand) };
    if (!this.#inProcess) orders.crashed(name);
    this.#copies.get(name)?.remove();
    const how = this.#inProcess ? "stops gracefully" : "is killed with SIGKILL";
    this.#progress.say(`${name} ${how} at ${orders.saved}/${EVENTS}, with ${inHand.length} in hand`);
    // Only now, since a crash may repeat an event that is being put behind a dead letter, and the demo counts them.
    for (const price of PRICES.slice(-DAMAGED.behind))
      this.#bus.publish(TicketUpdated, { id: DAMAGED.id, price }).catch((error: Error) => this.abort(error));
  }

  #noteTakeover(name: string, ticketId: string): void {
    const removed = this.#removed;
    if (!removed?.orphans.has(ticketId) || name === removed.name) return;
    removed.orphans.clear();
    this.#progress.say(`${name} takes over from ${removed.name} after ${seconds(removed.at)}`);
  }

  /** Repeats can still be on their way when every event has been saved once, so the broker has the last word. */
  async #isSettled(leftInOrders = 0): Promise<boolean> {
    const counts = GROUPS.map((group) => [group, this.#histories[group].saved] as const);
    this.#progress.show(counts);
    if (counts.some(([group, saved]) => saved < EVENTS - (group === "orders" ? leftInOrders : 0))) return false;
    return (await this.#bus.stats()).groups.every(({ backlog }) => backlog === 0);
  }

  async #watch(work: Promise<unknown>): Promise<void> {
    let done = false;
    work.then(
      () => {
        done = true;
      },
      (error: unknown) => this.abort(error),
    );
    if (!(await this.#until(() => done, 5))) throw new Error(`Stalled: nothing happened for ${STALL_TIME / 1000} s.`);
  }

  /** False after a stall. */
  async #until(condition: () => boolean | Promise<boolean>, interval = 50): Promise<boolean> {
    this.#activeAt = performance.now();
    while (!(await condition())) {
      if (this.#failure) throw this.#failure;
      if (performance.now() - this.#activeAt > STALL_TIME) return false;
      await sleep(interval);
    }
    return true;
  }

  #summarize(startedAt: number): void {
    this.#progress.say(`\nFinished in ${seconds(startedAt)}`);
    for (const group of GROUPS) {
      const { saved, failures, repeats, mostAtOnce, savesByCopy } = this.#histories[group];
      const shares = [...savesByCopy].sort().map(([copy, count]) => `${copy} ${count}`);
      console.log(`${group}: ${saved}/${EVENTS} saved, ${repeats} repeated, ${failures} failed attempts retried`);
      console.log(`  up to ${mostAtOnce} handlers at once; saves by copy: ${shares.join(", ")}`);
    }
  }
}
