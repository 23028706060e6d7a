import { afterUnref } from "../src/support/time.ts";
import { Child } from "../test/support/child.ts";
import { TcpProxy } from "../test/support/proxy.ts";
import type { HistoryWriter } from "./history.ts";
import { PUBLISHERS } from "./schedule.ts";
import type { Server } from "./servers.ts";
import type { Command, Plan } from "./worker/plan.ts";

/** A proxy answers TCP keepalives, so a server would otherwise keep the dead links of a dead process for ever. */
const DEAD_LINK_TIME = 60_000;

export interface FleetSetup {
  readonly program: URL;
  readonly nodes: readonly Server[];
  /** For each role that has a store. */
  readonly databases: Record<Plan["role"], Server | undefined>;
  readonly history: HistoryWriter;
  readonly plan: Pick<Plan, "transport" | "history" | "log" | "fixes" | "seed">;
  log(text: string): void;
}

/** A process, and the proxies that all its connections go through. */
export class Worker {
  readonly id: number;
  readonly proxies: readonly TcpProxy[];
  readonly exited: Promise<void>;
  frozen = false;
  /** It has been killed or told to stop. */
  leaving = false;
  readonly #child: Child<never>;
  readonly #history: HistoryWriter;
  #killed = false;

  constructor({ program, history, log }: FleetSetup, plan: Plan, proxies: TcpProxy[]) {
    this.id = plan.id;
    this.proxies = proxies;
    this.#history = history;
    history.write("spawn", this.id);
    this.#child = new Child(program, plan);
    this.exited = this.#child.exited.then(() => {
      const { exit, stderr } = this.#child;
      if (!this.#killed) history.write(this.leaving && exit === 0 ? "exit" : "crash", this.id);
      afterUnref(DEAD_LINK_TIME, () => {
        for (const proxy of proxies) proxy.cut();
      });
      log(`${plan.role} ${this.id} ended with ${exit}${stderr && `: ${stderr}`}`);
    });
  }

  tell(command: Command): void {
    this.leaving ||= command === "stop";
    this.#child.tell(command);
  }

  kill(): Promise<void> {
    if (!this.#killed && this.#child.exit === undefined) this.#history.write("kill", this.id);
    this.#killed = this.leaving = true;
    void this.#child.kill();
    return this.exited;
  }

  freeze(): void {
    this.frozen = true;
    this.#history.write("freeze", this.id);
    this.#child.freeze();
  }

  thaw(): void {
    this.frozen = false;
    this.#history.write("thaw", this.id);
    this.#child.thaw();
  }
}

/** The processes of a run. Each has a slot, which its replacement takes over. */
export class Fleet {
  readonly #setup: FleetSetup;
  readonly #workers: Worker[] = [];
  readonly #slots = new Map<number, Worker>();
  #lastId = 0;
  #rate = 0;
  #disposed = false;

  constructor(setup: FleetSetup) {
    this.#setup = setup;
  }

  /** Events a second, from all publishers together. */
  set rate(rate: number) {
    if (rate === this.#rate) return;
    this.#rate = rate;
    for (let slot = 0; slot < PUBLISHERS; slot++) this.#slots.get(slot)?.tell({ rate: rate / PUBLISHERS });
  }

  /** Undefined while the slot waits for a replacement. */
  at(slot: number): Worker | undefined {
    const worker = this.#slots.get(slot);
    return worker?.leaving ? undefined : worker;
  }

  /** With no slot, an extra consumer. */
  async spawn(slot = Infinity): Promise<Worker> {
    const { nodes, databases, plan, log } = this.#setup;
    const id = ++this.#lastId;
    const role = slot < PUBLISHERS ? "publisher" : "consumer";
    const proxies: TcpProxy[] = [];
    const linkTo = async (server: Server): Promise<string> => {
      if (server.path) return server.url;
      const proxy = await TcpProxy.to(server);
      proxies.push(proxy);
      return proxy.url;
    };
    // Each prefers another node of a cluster.
    const urls = await Promise.all(nodes.map((_, index) => linkTo(nodes[(id + index) % nodes.length] as Server)));
    const database = databases[role];
    const store = database && (await linkTo(database));
    const worker = new Worker(this.#setup, { ...plan, id, role, urls, store }, proxies);
    log(`${role} ${id} spawned`);
    worker.tell({ rate: this.#rate / PUBLISHERS });
    this.#workers.push(worker);
    this.#slots.set(slot, worker);
    if (this.#disposed) await this.dispose();
    return worker;
  }

  async dispose(): Promise<void> {
    this.#disposed = true;
    const workers = this.#workers.splice(0);
    await Promise.all(workers.map((worker) => worker.kill()));
    await Promise.all(workers.flatMap(({ proxies }) => proxies.map((proxy) => proxy[Symbol.asyncDispose]())));
  }
}
