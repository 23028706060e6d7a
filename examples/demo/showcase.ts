import { randomUUID } from "node:crypto";
import { type Bus, createBus, type LanebusError } from "lanebus";
import { serveDashboard } from "lanebus/ui";
import { fromUrl } from "lanebus/url";
import { defineServices, keepSelling } from "./shop.ts";

/** Handlers fail on purpose, and the dashboard shows it. */
function onError({ code, message }: LanebusError): void {
  if (code !== "HANDLER_FAILED") console.error(message);
}

/** Runs a small shop in a namespace of its own, and serves its dashboard, until `stop` aborts. */
export async function showcase(url: string, port: number | undefined, stop: AbortSignal): Promise<void> {
  const transport = fromUrl(url);
  const namespace = `demo-${randomUUID().slice(0, 8)}`;
  // Memory would otherwise keep a week of traffic.
  const retention = transport.name === "memory" ? 60_000 : undefined;
  const join = (service: string): Bus => createBus({ transport, namespace, service, retention, hooks: { onError } });
  const shop = join("shop");
  const instances: Bus[] = [];
  defineServices((service) => {
    const instance = join(service);
    instances.push(instance);
    return instance;
  });

  const server = await serveDashboard(shop, { port, title: "ticket shop" });
  let created = false;
  try {
    await shop.setup();
    created = true;
    await Promise.all(instances.map((instance) => instance.start()));
    console.log(
      `Namespace ${namespace}: a ticket shop on ${transport.name}\nDashboard: ${server.url}\nCtrl-C stops it.`,
    );
    await keepSelling(shop, stop);
  } finally {
    await Promise.all([server.close(), ...[shop, ...instances].map((bus) => bus.stop())]);
    if (created) await shop.deleteNamespace();
  }
}
