from undeterred.server.routing import Routes

routes = Routes("operations")
