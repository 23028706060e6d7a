import { useEffect, useState } from "preact/hooks";
import { type Query, queryText } from "./client.ts";

export type View = "overview" | "group" | "stuck" | "dead" | "tail" | "routing" | "sagas";

/** It lives in the URL's fragment, so that a view can be bookmarked and passed on. */
export interface Route {
  view: string;
  params: Record<string, string | undefined>;
}

export function linkTo(view: View, query: Query = {}): string {
  const text = queryText(query);
  return `#/${view}${text && `?${text}`}`;
}

export function goTo(view: View, query: Query): void {
  location.hash = linkTo(view, query);
}

function currentRoute(): Route {
  const [, view = "overview", query] = /^#\/(\w+)(?:\?(.*))?$/.exec(location.hash) ?? [];
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function useRoute(): Route {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const follow = (): void => setRoute(currentRoute());
    addEventListener("hashchange", follow);
    follow();
    return () => removeEventListener("hashchange", follow);
  }, []);
  return route;
}
