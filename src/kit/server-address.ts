import type { ServerAddress } from "../port/transport.ts";

/** Of a URL's `host`, such as "db:5432" or "[::1]". */
export function serverAt(host: string | undefined, defaultPort: number): ServerAddress | undefined {
  const [, name, port] = /^(.+?)(?::(\d+))?$/.exec(host ?? "") ?? [];
  return name ? { address: name.replace(/^\[|\]$/g, ""), port: Number(port ?? defaultPort) } : undefined;
}
