import type { Transport } from "../port/transport.ts";
import { atSite, type Site } from "../support/instrumenting.ts";
import type { GroupDescription } from "./description.ts";
import type { Middleware } from "./options.ts";

/** The middleware as it runs on a transport, and in a group if there is one. */
export function placed(
  middleware: readonly Middleware[],
  { server }: Transport,
  group?: () => GroupDescription,
): Middleware[] {
  let known: { source: string | undefined; types: Set<string> } | undefined;
  const site: Site = {
    server,
    templateOf(type) {
      // Not before the first event, when the group has all of its handlers.
      if (group && !known) {
        const { external, handlers } = group();
        known = { source: external, types: new Set(handlers.map(({ pattern }) => pattern)) };
      }
      return known?.types.has(type) ? undefined : known?.source;
    },
  };
  return middleware.map((each) => ({
    publish: atSite(each.publish, site),
    handle: atSite(each.handle, site),
    handleBatch: atSite(each.handleBatch, site),
    watch: atSite(each.watch, site)?.bind(each),
  }));
}
