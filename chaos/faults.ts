import { sleep } from "../src/support/time.ts";
import type { TcpProxy } from "../test/support/proxy.ts";
import { lockFile } from "../test/support/sqlite-broker.ts";
import type { Fleet, Worker } from "./fleet.ts";
import type { HistoryWriter } from "./history.ts";
import { CONSUMERS, type Fault, type FaultKind, PUBLISHERS } from "./schedule.ts";
import type { Broker, Server } from "./servers.ts";

export interface Scene {
  readonly fleet: Fleet;
  /** The broker, and the store's database if there is one. */
  readonly brokers: readonly Broker[];
  readonly history: HistoryWriter;
  /** Aborts when the run is given up. */
  readonly over: AbortSignal;
  log(text: string): void;
}

/** How long a link holds what is sent, before a `strand` resets the client. */
const STRANDING_TIME = 200;

/** A writer that is not frozen has given the lock up by then. */
const LOCK_TIME = 250;

/** Does the harm that a schedule names, and undoes it. */
export class Saboteur {
  /** What was really done: a fault that finds its process gone, or already frozen, is passed over. */
  readonly done = new Map<FaultKind, number>();
  readonly #scene: Scene;
  /** Workers whose links have a fault now. */
  readonly #cutOff = new Set<Worker>();

  constructor(scene: Scene) {
    this.#scene = scene;
  }

  /** Graceful stops and added processes are no faults. */
  get faults(): number {
    return [...this.done].reduce((sum, [kind, count]) => (kind === "stop" || kind === "add" ? sum : sum + count), 0);
  }

  /** Resolves when the fault is over. */
  async inflict(fault: Omit<Fault, "at">): Promise<void> {
    const { fleet, over } = this.#scene;
    const { kind, slot, lasts } = fault;
    const worker = fleet.at(slot);
    if (over.aborted) return;
    if (kind === "kill-broker" && this.#file) return this.#killAll(fault);
    if (kind === "kill-broker" || kind === "restart-broker") return this.#strikeBroker(fault);
    if (kind === "add") {
      const extra = await fleet.spawn();
      this.#note(fault, `process ${extra.id}`);
      await sleep(lasts, over);
      return extra.tell("stop");
    }
    if (!worker) return;
    if (kind === "kill" || kind === "stop") {
      this.#note(fault, `process ${worker.id}`);
      if (kind === "kill") await worker.kill();
      else worker.tell("stop");
      await sleep(lasts, over);
      if (!over.aborted) await fleet.spawn(slot);
    } else if (kind !== "freeze") await this.#strikeLinks(fault, worker);
    else if (!worker.frozen) {
      this.#note(fault, `process ${worker.id}`);
      worker.freeze();
      const [isOutage] = await Promise.all([this.#noteIfLocked(), sleep(lasts, over)]);
      worker.thaw();
      if (isOutage) this.#scene.history.write("mend");
    }
  }

  get #file(): string | undefined {
    return this.#scene.brokers[0]?.nodes[0]?.path;
  }

  /** A process that is frozen in the middle of a commit holds up all the others. */
  async #noteIfLocked(): Promise<boolean> {
    if (!this.#file) return false;
    const unlock = await lockFile(this.#file, LOCK_TIME);
    unlock?.();
    if (unlock) return false;
    this.#scene.history.write("harm");
    this.#scene.log("the file is locked");
    return true;
  }

  /** The nearest that a file comes to a server's crash. */
  async #killAll(fault: Omit<Fault, "at">): Promise<void> {
    const slots = Array.from({ length: PUBLISHERS + CONSUMERS }, (_, slot) => slot);
    await Promise.all(slots.map((slot) => this.inflict({ ...fault, kind: "kill", slot })));
  }

  async #strikeLinks(fault: Omit<Fault, "at">, worker: Worker): Promise<void> {
    if (this.#cutOff.has(worker) || worker.proxies.length === 0) return;
    const { history } = this.#scene;
    this.#note(fault, `process ${worker.id}`);
    this.#cutOff.add(worker);
    history.write("harm", worker.id);
    await Promise.all(worker.proxies.map((proxy) => this.#strikeLink(fault, proxy)));
    history.write("mend", worker.id);
    this.#cutOff.delete(worker);
  }

  async #strikeLink({ kind, lasts, lot }: Omit<Fault, "at">, proxy: TcpProxy): Promise<void> {
    const { over } = this.#scene;
    if (kind === "cut") proxy.cut();
    if (kind === "sever") proxy.sever();
    if (kind === "swallow") proxy.swallow({ newOnesToo: true });
    if (kind === "lag") proxy.latency = 20 + lot / 2;
    if (kind === "hold" || kind === "strand") proxy.hold(lasts);
    const stranding = kind === "strand" && sleep(STRANDING_TIME, over).then(() => proxy.resetClients());
    await Promise.all([sleep(lasts, over), stranding]);
    // The swallowed connections stay dead, and their ends must find that out.
    if (kind === "swallow") proxy.admit();
    proxy.latency = 0;
  }

  async #strikeBroker(fault: Omit<Fault, "at">): Promise<void> {
    const { brokers, history, over, log } = this.#scene;
    const broker = brokers[fault.lot % 3 === 0 ? brokers.length - 1 : 0] as Broker;
    const node = await this.#leaderOf(broker, fault.lot);
    if (!node) return;
    const name = node.path ? "the file" : `port ${node.port}`;
    this.#note(fault, name);
    history.write("harm");
    await node.stop(fault.kind === "kill-broker" ? "kill" : "clean");
    // The rest of a cluster must elect a leader without it.
    await sleep(fault.lasts + (broker.nodes.length > 1 ? 10_000 : 0), over);
    await node.start();
    while (!over.aborted && !(await broker.isWhole())) await sleep(200, over);
    history.write("mend");
    log(`${name} is back`);
  }

  async #leaderOf(broker: Broker, lot: number): Promise<Server | undefined> {
    const { over, log } = this.#scene;
    for (let tries = 0; tries < 10 && !over.aborted; tries++) {
      try {
        return await broker.leader(lot);
      } catch (error) {
        log(`no leader found: ${error}`);
        await sleep(500, over);
      }
    }
    return undefined;
  }

  #note({ kind, lasts }: Omit<Fault, "at">, target: string): void {
    this.done.set(kind, (this.done.get(kind) ?? 0) + 1);
    this.#scene.log(`FAULT ${kind} of ${target}, for ${lasts} ms`);
  }
}
