import type { Channel } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unknownNamespace } from "../../../port/errors.ts";
import { Reply, tolerate } from "../client/errors.ts";
import { withLock } from "../client/lock.ts";
import type { Access, Held } from "../state/record-queue.ts";
import type { GroupRecord, Layout } from "../state/registry.ts";
import {
  declareCopiesExchange,
  declareDueExchange,
  declareDueQueue,
  declareRecordQueue,
  type GroupTopology,
  type Shape,
} from "./topology.ts";

/** Names an exchange that is absent while the namespace is being declared, so that half of it is not taken for all. */
const WHOLE = "whole";

interface NamespaceSetup {
  readonly access: Access;
  readonly mustExist: boolean;
  readonly recordKeys: readonly string[];
  readonly layoutQueue: string;
  hold(work: (held: Held<Layout>) => Promise<void>): Promise<void>;
  topologyOf(shape: Shape): GroupTopology;
}

/** The exchanges and record queues that a namespace's groups share: declared at first, and again when one is gone. */
export class Namespace {
  readonly #setup: NamespaceSetup;

  constructor(setup: NamespaceSetup) {
    this.#setup = setup;
  }

  /** Declares whatever the namespace itself lacks. */
  async ensure(): Promise<void> {
    const { line, names } = this.#setup.access;
    if (await this.#isWhole()) return;
    if (this.#setup.mustExist) {
      const layout = line.use(({ channel }) => channel.checkQueue(this.#setup.layoutQueue));
      if (!(await layout.catch(tolerate(Reply.notFound)))) throw unknownNamespace(names.namespace);
    }
    await withLock(line, names.own("setup"), () => this.#declareNamespace());
  }

  async #isWhole(): Promise<boolean> {
    const { line, names } = this.#setup.access;
    const check = line.use(async ({ channel }) => {
      await channel.checkExchange(names.events);
      await channel.checkExchange(names.control);
      await channel.checkQueue(this.#setup.layoutQueue);
      return channel.checkExchange(names.own(WHOLE));
    });
    return (await check.catch(tolerate(Reply.notFound))) !== undefined;
  }

  async #declareNamespace(): Promise<void> {
    const { line, names, report } = this.#setup.access;
    if (await this.#isWhole()) return;
    await line.use(async ({ channel }) => {
      await channel.deleteExchange(names.own(WHOLE));
      await channel.assertExchange(names.control, "direct");
      for (const key of this.#setup.recordKeys) await declareRecordQueue(channel, names, key);
    });
    await this.#setup.hold(async (held) => {
      const { channel } = held.wire;
      const groups = held.value.groups.filter((group) => !group.deleted);
      await this.#declareExchange(channel, groups);
      if (held.value.longestWait !== undefined) await declareDueQueue(channel, names);
      if (groups.length === 0) return;
      // Broadcast instances bind their queues again when they hear of a change.
      await held.write(held.value);
      const message = `An exchange of namespace "${names.namespace}" was gone from the broker. It is declared again, with its bindings. Find out what deleted it.`;
      report(new LanebusError("RESOURCE_LOST", message));
    });
    await line.use(({ channel }) => channel.assertExchange(names.own(WHOLE), "fanout"));
  }

  /**
   * An exchange takes publishes from the moment that it exists, and drops what it has no binding for yet. So the groups
   * are first bound to a stand-in. That is the new exchange's alternate until its first binding, which passes everything
   * on to the stand-in. A queue that is reached both ways gets one copy.
   */
  async #declareExchange(channel: Channel, groups: readonly GroupRecord[]): Promise<void> {
    const { line, names } = this.#setup.access;
    const standIn = names.own("stand-in");
    const restoring = groups.length > 0;
    const copies = groups.some(({ mode }) => mode === "broadcast") && (await declareCopiesExchange(channel, names));
    if (restoring) {
      await channel.assertExchange(standIn, "topic");
      if (copies) await channel.bindExchange(copies, standIn, "#");
      for (const group of groups) await this.#setup.topologyOf(group).declare(channel, group.bindings, standIn);
      await declareDueExchange(channel, names, standIn);
    }
    if (!(await line.use((wire) => wire.channel.checkExchange(names.events)).catch(tolerate(Reply.notFound))))
      await channel.assertExchange(names.events, "topic", restoring ? { alternateExchange: standIn } : {});
    if (restoring) await channel.bindExchange(standIn, names.events, "#");
    // This one stays, since nothing tells when the last broadcast instance has bound its queue again.
    if (copies) await channel.bindExchange(copies, names.events, "#");
    await declareDueExchange(channel, names);
    for (const group of groups) await this.#setup.topologyOf(group).rebind(channel, group.bindings);
    await channel.deleteExchange(standIn);
  }
}
