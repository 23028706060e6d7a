import { useEffect, useState } from "preact/hooks";
import { type Query, queryText } from "./client.ts";

export type View = "overview" | "group" | "key" | "stuck" | "dead" | "tail" | "routing" | "sagas";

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

/** For what changes at every keystroke, and should not fill the history. */
export function amendAddress(view: View, query: Query): void {
  history.replaceState(null, "", linkTo(view, query));
  dispatchEvent(new Event("hashchange"));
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
