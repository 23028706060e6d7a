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
      const { backlog, dead, instances } = await findGroup(bus, group);
      const held = `${counted(backlog, "unhandled event")} and ${counted(dead, "dead letter")}`;
      const running = instances > 0 ? ` Its ${counted(instances, "running instance")} will stop consuming.` : "";
      return `Group "${group}" in namespace "${options.namespace}" will be deleted, with ${held}.${running}`;
    });
    await bus.deleteGroup(group);
    await printResult(options, { deleted: group }, `Deleted group "${group}".`);
  });
}
