import { setMaxListeners } from "node:events";
import { busStopped } from "../errors.ts";
import type { Membership, Prepare } from "../port/transport.ts";
import type { StoredGroup } from "./group-rules.ts";

export interface Joinable extends Required<Membership> {
  /** `leave` follows, if it rejects. */
  start(): Promise<void>;
  /** Stops at once, and waits for nothing. */
  abandon(): void;
}

/** A connection's memberships, from joining until they leave or the connection closes. */
export class Memberships<Member extends Joinable> {
  readonly #members = new Set<Member>();
  readonly #closed = new AbortController();
  /** Also for stopping the connection's background work. */
  readonly closed: AbortSignal = this.#closed.signal;

  constructor() {
    setMaxListeners(0, this.closed);
  }

  get all(): Member[] {
    return [...this.#members];
  }

  async join(group: StoredGroup, prepare: Prepare | undefined, create: () => Member): Promise<Membership> {
    await prepare?.(group.reset ?? (group.successor ? group.incarnation : undefined));
    if (this.closed.aborted) throw busStopped();
    const member = create();
    const leave: Membership["leave"] = (handlersEnded) =>
      member.leave(handlersEnded).finally(() => this.#members.delete(member));
    this.#members.add(member);
    try {
      await member.start();
    } catch (error) {
      await leave();
      throw error;
    }
    return { reset: member.reset, problem: () => member.problem(), setOutdated: (is) => member.setOutdated(is), leave };
  }

  close(): void {
    this.#closed.abort();
    for (const member of this.#members) member.abandon();
  }
}
