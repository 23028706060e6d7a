import type { Handler, InTransaction } from "../consume/handler.ts";
import type { Hooks, Reporter } from "../consume/observe/reporter.ts";
import type { PublishFn } from "../consume/settings.ts";
import { LanebusError } from "../errors.ts";
import type { EventDefinition } from "../event/define.ts";
import { checkName, timerNameOf, timerType } from "../event/names.ts";
import type { HandlerTransaction, SagaTable } from "../port/store.ts";
import type { SagaContext } from "../saga/draft.ts";
import { loadKey } from "../saga/inspect.ts";
import { StateCodec } from "../saga/state.ts";
import { Steps } from "../saga/steps.ts";
import { Timers } from "../saga/timers.ts";
import type { Awaitable } from "../support/async.ts";
import type { Clock } from "../support/clock.ts";
import { aFunction, checkValue } from "../support/options.ts";
import type { GroupDescription } from "./description.ts";
import type { Group, GroupInbox, LocalGroup } from "./group.ts";
import type { GroupOptions, HandlerOptions } from "./group-options.ts";
import { groupOptionsOf, type SagaOptions } from "./saga-options.ts";
import type { Storage } from "./storage.ts";

export type SagaHandler<State = unknown, Data = unknown, Tx = HandlerTransaction> = (
  data: Data,
  ctx: SagaContext<State, Data, Tx>,
) => Awaitable<unknown>;
export type TimerHandler<State = unknown, Tx = HandlerTransaction> = (
  ctx: SagaContext<State, undefined, Tx>,
) => Awaitable<unknown>;

/** A group with a state and timers for each key. Each call of a handler is a step, which commits once or not at all. */
export interface Saga<State = unknown, Tx = HandlerTransaction>
  extends Pick<Group, "name" | "describe" | "pause" | "resume"> {
  on<Data>(
    event: EventDefinition<unknown, Data>,
    handler: SagaHandler<State, Data, Tx>,
    options?: HandlerOptions<Data, InTransaction<Tx>, Tx>,
  ): this;
  on(
    pattern: string,
    handler: SagaHandler<State, unknown, Tx>,
    options?: HandlerOptions<unknown, InTransaction<Tx>, Tx>,
  ): this;
  /** Runs in its key's order, when a timer of this name is due. */
  onTimer(name: string, handler: TimerHandler<State, Tx>): this;
  /** The key's state as it was last committed. The bus need not have started. */
  get(key: string | number): Promise<State | undefined>;
}

/** What a saga adds to its group. */
export interface SagaParts {
  readonly hooks: Hooks;
  open(): Promise<GroupInbox>;
}

interface Wiring {
  readonly storage: Storage;
  readonly publish: PublishFn;
  readonly clock: Clock;
  readonly reporter: Reporter;
  readonly source: string;
  readonly escapeAttributes: boolean;
  addGroup(options: GroupOptions, saga: SagaParts): LocalGroup;
}

/** A saga as this bus runs it. */
export class LocalSaga implements Saga {
  readonly name: string;
  readonly #group: LocalGroup;
  readonly #table: SagaTable;
  readonly #codec: StateCodec;
  readonly #timerNames = new Set<string>();

  constructor(name: string, options: SagaOptions, wiring: Wiring) {
    const groupOptions = groupOptionsOf(name, options);
    const { storage, publish } = wiring;
    const { session, nudge } = storage;
    const reporter = wiring.reporter.forGroup(name, [options.hooks]);
    const timers = new Timers({
      ...wiring,
      saga: name,
      table: session.sagas,
      target: storage.homeTarget,
      nudge,
      report: (fault) => reporter.report("warn", fault),
    });
    this.name = name;
    this.#table = session.sagas;
    this.#codec = new StateCodec(name, options.schema);
    const settings = { saga: name, session, timers, publish, nudge, codec: this.#codec, timerNames: this.#timerNames };
    this.#group = wiring.addGroup(groupOptions, {
      hooks: { onDeadLetter: (event) => timerNameOf(event.type) && timers.stopSending(event) },
      async open() {
        const steps = await Steps.open({ ...settings, inbox: groupOptions.inbox });
        storage.sweepInbox();
        return steps;
      },
    });
    storage.keep(timers.upkeep);
  }

  on(
    target: EventDefinition | string,
    handler: SagaHandler<never, never>,
    options?: HandlerOptions<never, never>,
  ): this {
    checkValue(`The handler of on() in saga "${this.name}"`, handler, aFunction);
    const step: Handler = (data, ctx) => {
      // A pattern such as "*" also matches a timer that has lost its handler.
      const timer = timerNameOf(ctx.type);
      if (timer)
        throw new LanebusError("NO_HANDLER", `No handler here takes timer "${timer}". Add onTimer("${timer}").`);
      return (handler as Handler)(data, ctx);
    };
    this.#group.on(target, step, options);
    return this;
  }

  onTimer(name: string, handler: TimerHandler): this {
    checkName("timer name", name);
    checkValue(`The handler of onTimer("${name}")`, handler, aFunction);
    this.#group.on(timerType(name), (_, ctx) => handler(ctx), { bind: false });
    this.#timerNames.add(name);
    return this;
  }

  async get(key: string | number): Promise<unknown> {
    return this.#codec.read(String(key), (await loadKey(this.#table, this.name, key)).state);
  }

  describe(): GroupDescription {
    return this.#group.describe();
  }

  pause(options?: { timeout?: number }): Promise<void> {
    return this.#group.pause(options);
  }

  resume(): Promise<void> {
    return this.#group.resume();
  }
}
