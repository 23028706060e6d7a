import type {
  Bus,
  BusOptions,
  Context,
  GroupOptions,
  OrmAdapter,
  Store,
  StoreSession,
  Transaction,
} from "../../index.ts";
import { memory } from "../../index.ts";
import { Keyed, Rig, type Step, until } from "../conformance/rig.ts";

/** A store, and the way in which its users come by transactions. */
export interface StoreUnderTest {
  readonly store: Store;
  /** Commits if `work` resolves, and otherwise rolls back and rejects. */
  transaction(work: (tx: Transaction) => Promise<void>): Promise<unknown>;
  /** A client of the same database that is in no transaction. */
  readonly outside: Transaction;
  /** To run the inbox's cases in an ORM's transactions. */
  readonly orm?: OrmAdapter;
}

/** Buses on one `memory()` and the store, and a session of its own for what no bus shows. */
export class StoreRig extends Rig {
  readonly subject: StoreUnderTest;
  readonly session: StoreSession;

  constructor(subject: StoreUnderTest) {
    super(memory());
    this.subject = subject;
    this.session = subject.store.session(this.namespace, false);
  }

  override bus(options: Partial<BusOptions> = {}): Bus {
    return super.bus({ store: this.subject.store, ...options });
  }

  get inbox(): GroupOptions {
    return { inbox: this.subject.orm ?? true, retry: { delay: 1 } };
  }

  /** A started instance of group "g", which has an inbox. */
  withInbox(handler: (step: Step, ctx: Context) => unknown, options: GroupOptions = {}): Promise<Bus> {
    return this.consumer(Keyed, { ...this.inbox, ...options }, handler);
  }

  /** Gives the numbers that a group hears, on a bus with no store, and so no relay. */
  async listen(pattern = "*"): Promise<number[]> {
    const heard: number[] = [];
    await this.instance((bus) => bus.group("audit").on(pattern, (step) => heard.push((step as Step).n)), {
      store: undefined,
    });
    return heard;
  }

  /** Waits for the outbox to be empty, and for the groups to have settled all that it held. */
  untilQuiet(bus: Bus): Promise<void> {
    const isQuiet = async (): Promise<boolean> => {
      const { groups, outbox } = await bus.stats();
      return outbox?.depth === 0 && groups.every(({ backlog }) => backlog === 0);
    };
    // Twice, since an event can move from the outbox to the broker between the readings of the two.
    return until(async () => (await isQuiet()) && (await isQuiet()));
  }

  override async deleteNamespaces(): Promise<void> {
    await super.deleteNamespaces();
    await this.session.clear().finally(() => this.session.close());
  }
}

export type StoreCases = Record<string, (rig: StoreRig) => Promise<void>>;

export const step = (n: number, key = "a"): Step => ({ key, n });

export function undo(): never {
  throw new Error("undo");
}
