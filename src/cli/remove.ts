import { type Bus, type DeleteNamespaceOptions, LanebusError } from "../index.ts";
import { findGroup, type GlobalOptions, withBus } from "./connect.ts";
import { Failure } from "./failure.ts";
import { confirm, printResult } from "./terminal.ts";
import { counted } from "./text.ts";

export function unbind(group: string, pattern: string, options: GlobalOptions): Promise<void> {
  return withBus(options, async (bus) => {
    const { bindings } = await findGroup(bus, group);
    if (!bindings.includes(pattern)) {
      const known = bindings.join(", ") || "none";
      throw new Failure("NOT_FOUND", `Group "${group}" has no binding "${pattern}". Its bindings are: ${known}.`);
    }
    await confirm(
      options,
      () => `Group "${group}" in namespace "${options.namespace}" will stop collecting ${pattern}.`,
    );
    await bus.unbind(group, pattern);
    await printResult(options, { group, unbound: pattern }, `Unbound ${pattern} from group "${group}".`);
  });
}

export function deleteGroup(group: string, options: GlobalOptions): Promise<void> {
  return withBus(options, async (bus) => {
    await confirm(options, async () => {
      const { backlog, parked, dead, instances } = await findGroup(bus, group);
      const held = `${counted(backlog + parked.events, "unhandled event")} and ${counted(dead, "dead letter")}`;
      const running = instances > 0 ? ` Its ${counted(instances, "running instance")} will stop consuming.` : "";
      return `Group "${group}" in namespace "${options.namespace}" will be deleted, with ${held}.${running}`;
    });
    await bus.deleteGroup(group);
    await printResult(options, { deleted: group }, `Deleted group "${group}".`);
  });
}

export function deleteNamespace(namespace: string, options: GlobalOptions & DeleteNamespaceOptions): Promise<void> {
  const { storeRows } = options;
  return withBus({ ...options, namespace }, async (bus) => {
    await confirm(
      options,
      async () => `Namespace "${namespace}" will be deleted for good${await contentsOf(bus, options)}`,
    );
    await bus.deleteNamespace({ storeRows });
    await printResult(options, { deleted: namespace }, `Deleted namespace "${namespace}".`);
  });
}

async function contentsOf(bus: Bus, { storeRows }: DeleteNamespaceOptions): Promise<string> {
  const stats = await bus.stats().catch((error: unknown) => {
    const isAbsent = error instanceof LanebusError && error.code === "UNKNOWN_NAMESPACE";
    if (!isAbsent || storeRows !== "delete") throw error;
  });
  if (!stats) return ", with whatever the broker and the store still have of it.";
  const { groups, outbox } = stats;
  const total = (field: "dead" | "instances"): number => groups.reduce((sum, group) => sum + group[field], 0);
  const unhandled = groups.reduce((sum, { backlog, parked }) => sum + backlog + parked.events, 0);
  const held = `${counted(groups.length, "group")}, ${counted(unhandled, "unhandled event")} and ${counted(total("dead"), "dead letter")}`;
  const unsent = outbox && counted(outbox.depth + outbox.delayed + outbox.refused, "unsent event");
  const rows = unsent && storeRows !== "keep" ? ` So will its inbox, and its outbox with ${unsent}.` : "";
  const running =
    total("instances") > 0 ? ` Its ${counted(total("instances"), "running instance")} must stop first.` : "";
  return `, with its history, its delayed events, ${held}.${rows}${running}`;
}
